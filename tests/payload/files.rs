//! Changes files at random, and describes all that a job can see of them.

use std::{
    ffi::{CStr, CString, c_char, c_void},
    fs::{self, File, Permissions},
    io::{self, Write},
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{MetadataExt, PermissionsExt, lchown, symlink},
        },
    },
    path::{Path, PathBuf},
};

unsafe extern "C" {
    fn ioctl(fd: i32, request: u64, ...) -> i32;
    fn listxattr(path: *const c_char, names: *mut c_void, size: usize) -> isize;
fn llistxattr(path: *const c_char, names: *mut c_void, size: usize) -> isize;
    fn setxattr(
        path: *const c_char,
        name: *const c_char,
        value: *const c_void,
        size: usize,
        flags: i32,
    ) -> i32;
    fn mkfifo(path: *const c_char, mode: u32) -> i32;
    fn renameat2(at: i32, from: *const c_char, at: i32, to: *const c_char, flags: u32) -> i32;
    fn utimensat(at: i32, path: *const c_char, times: *const [i64; 4], flags: i32) -> i32;
}

const AT_FDCWD: i32 = -100;
const AT_SYMLINK_NOFOLLOW: i32 = 0x100;
const RENAME_EXCHANGE: u32 = 2;
const GET_FLAGS: u64 = 0x8008_6601;
const SET_FLAGS: u64 = 0x4008_6602;
const GET_GENERATION: u64 = 0x8008_7601;
const SET_GENERATION: u64 = 0x4008_7602;
/// `chattr +d`, `+A` and `+S`.
const FLAGS: [u32; 3] = [0x40, 0x80, 0x8];
const TELLTALE_GENERATION: u32 = 77;
/// Times that a job sets lie before this, and those of the image and of sortie after it.
const TELLTALE_SECONDS: i64 = 1_000_000;
/// Gives user 7 all rights.
const ACL: &[u8] = b"\x02\0\0\0\x01\0\x07\0\xff\xff\xff\xff\x02\0\x07\0\x07\0\0\0\
    \x04\0\x07\0\xff\xff\xff\xff\x10\0\x07\0\xff\xff\xff\xff\x20\0\x07\0\xff\xff\xff\xff";
/// `CAP_CHOWN`.
const CAPABILITY: &[u8] = b"\0\0\0\x02\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

/// The first four are those in which sortie undoes additions.
const FOLDERS: [&str; 10] = [
    "/", "/tmp", "/etc", "/srv/app", "/sandbox", "/srv", "/var/log", "/dev", "/dev/shm", "/var/empty",
];
const FILES: [&str; 7] = [
    "/etc/notes",
    "/etc/hostname",
    "/tmp/kept",
    "/srv/app/main",
    "/var/log/old",
    "/dev/null",
    "/dev/stderr",
];

fn c_path(path: &Path) -> CString {
    CString::new(path.as_os_str().as_bytes()).unwrap()
}

struct Vandal {
    state: u64,
    made: Vec<PathBuf>,
    /// How many of [`FOLDERS`] it visits. With few, a job mostly only adds.
    reach: usize,
}

impl Vandal {
    fn below(&mut self, bound: usize) -> usize {
        self.state = (self.state.wrapping_mul(6364136223846793005)).wrapping_add(1442695040888963407);
        (self.state >> 33) as usize % bound
    }

    fn folder(&mut self) -> PathBuf {
        FOLDERS[self.below(self.reach)].into()
    }

    fn new_name(&mut self) -> PathBuf {
        let names: [&[u8]; 5] = [b"f", b".hidden", b"a b\n", b"\xff\xfe", &[b'n'; 255]];
        let name = std::ffi::OsStr::from_bytes(names[self.below(names.len())]);
        let path = self.folder().join(name);
        self.made.push(path.clone());
        path
    }

    fn victim(&mut self) -> PathBuf {
        match self.below(5) {
            0 => FILES[self.below(FILES.len())].into(),
            1 | 2 if !self.made.is_empty() => {
                let index = self.below(self.made.len());
                self.made[index].clone()
            }
            _ => self.folder(),
        }
    }

    fn set_xattr(&mut self, name: &CStr, value: &[u8]) {
        let path = c_path(&self.victim());
        // SAFETY: reads two strings and the value.
        unsafe { setxattr(path.as_ptr(), name.as_ptr(), value.as_ptr().cast(), value.len(), 0) };
    }

    fn set_number(&mut self, requests: [u64; 2], change: impl Fn(u32) -> u32) -> io::Result<()> {
        let path = self.victim();
        if !(path.is_dir() || path.is_file()) {
            return Ok(());
        }
        let file = File::open(path)?;
        let mut number = 0u64;
        // SAFETY: each call reads or writes one `long`.
        unsafe {
            ioctl(file.as_raw_fd(), requests[0], &raw mut number);
            number = change(number as u32).into();
            ioctl(file.as_raw_fd(), requests[1], &raw const number);
        }
        Ok(())
    }

    fn act(&mut self) -> io::Result<()> {
        match self.below(26) {
            0..=4 => drop(File::create_new(self.new_name())?.write(b"secret")),
            5 => File::create_new(self.new_name())?.write_all(&vec![7; 1 << 20])?,
            6 => fs::create_dir(self.new_name())?,
            7 => symlink(self.victim(), self.new_name())?,
            8 => fs::hard_link(self.victim(), self.new_name())?,
            // SAFETY: reads the string.
            9 => _ = unsafe { mkfifo(c_path(&self.new_name()).as_ptr(), 0o600) },
            10 => fs::rename(self.victim(), self.new_name())?,
            11 => fs::rename(self.victim(), self.victim())?,
            12 => {
                let [a, b] = [self.victim(), self.victim()].map(|path| c_path(&path));
                // SAFETY: reads two strings.
                unsafe { renameat2(AT_FDCWD, a.as_ptr(), AT_FDCWD, b.as_ptr(), RENAME_EXCHANGE) };
            }
            13 => fs::remove_file(self.victim())?,
            14 => {
                let path = self.folder();
                if path != Path::new("/") {
                    fs::remove_dir_all(&path)?;
                    fs::create_dir(path)?;
                }
            }
            15 => fs::set_permissions(self.victim(), Permissions::from_mode(0o2710))?,
            16 => lchown(self.victim(), Some(7), Some(8))?,
            17 => {
                let path = c_path(&self.victim());
                // SAFETY: reads the string and two times.
                unsafe { utimensat(AT_FDCWD, path.as_ptr(), &[5, 0, 6, 0], AT_SYMLINK_NOFOLLOW) };
            }
            18 => self.set_xattr(c"user.note", b"secret"),
            19 => {
                let name = [c"system.posix_acl_access", c"system.posix_acl_default"][self.below(2)];
                self.set_xattr(name, ACL)
            }
            20 => self.set_xattr(c"security.capability", CAPABILITY),
            21 => {
                let flag = FLAGS[self.below(FLAGS.len())];
                self.set_number([GET_FLAGS, SET_FLAGS], |flags| flags | flag)?
            }
            22 => self.set_number([GET_GENERATION, SET_GENERATION], |_| TELLTALE_GENERATION)?,
            23 => {
                let path = self.victim();
                if path.is_file() {
                    File::options().append(true).open(path)?.write_all(b"secret")?
                }
            }
            24 => self.fill_folder()?,
            _ => self.nest()?,
        }
        Ok(())
    }

    /// Grows a folder, and half of the time empties it again.
    fn fill_folder(&mut self) -> io::Result<()> {
        let folder = self.folder();
        let count = [12, 100, 400][self.below(3)];
        let paths = Vec::from_iter((0..count).map(|number| folder.join(format!("{number:060}"))));
        paths.iter().try_for_each(|path| File::create_new(path).map(drop))?;
        match self.below(2) {
            0 => paths.iter().try_for_each(fs::remove_file),
            _ => Ok(()),
        }
    }

    /// Deeper than any path can name.
    fn nest(&mut self) -> io::Result<()> {
        std::env::set_current_dir(self.folder())?;
        for _ in 0..30 {
            let name = "d".repeat(200);
            fs::create_dir(&name)?;
            std::env::set_current_dir(name)?;
        }
        fs::set_permissions(".", Permissions::from_mode(0))
    }
}

/// Does a few things to the files, as `seed` decides. Many of them fail.
pub fn vandalize(seed: u64) {
    let mut vandal = Vandal {
        state: seed,
        made: Vec::new(),
        reach: FOLDERS.len(),
    };
    vandal.below(1);
    vandal.reach = [2, 4, 5, FOLDERS.len()][vandal.below(4)];
    for _ in 0..[1, 2, 4, 12][vandal.below(4)] {
        let _ = vandal.act();
    }
}

fn xattr_names(path: &Path) -> String {
    let mut names = [0u8; 1024];
    // SAFETY: reads the string, and writes at most `names`.
    let length = unsafe { llistxattr(c_path(path).as_ptr(), names.as_mut_ptr().cast(), names.len()) };
    names[..length.max(0) as usize].escape_ascii().to_string()
}

/// Prints a line for `path` and for each file below it, without what differs between two fresh
/// containers: inode numbers, and how recent a time is.
pub fn describe(path: &Path) {
    let Ok(found) = fs::symlink_metadata(path) else {
        return println!("{path:?} is missing");
    };
    // It is always new, and its number of links follows the host's processes.
    if path == Path::new("/proc") {
        return;
    }
    let is_backdated = found.mtime().min(found.atime()) < TELLTALE_SECONDS;
    print!(
        "{path:?} {:o} {}:{} links {} size {} backdated {is_backdated} xattrs {} {:?}",
        found.mode(),
        found.uid(),
        found.gid(),
        found.nlink(),
        // Less than a block counts a folder's entries in one layer, which a copy-up changes.
        if found.is_dir() { found.size().max(found.blksize()) } else { found.size() },
        xattr_names(path),
        fs::read_link(path).ok(),
    );
    if found.is_dir() || found.is_file() {
        let file = File::open(path).unwrap();
        let [flags, generation] = [GET_FLAGS, GET_GENERATION].map(|request| {
            let mut number = 0u64;
            // SAFETY: writes one `long`.
            unsafe { ioctl(file.as_raw_fd(), request, &raw mut number) };
            number as u32
        });
        print!(" flags {flags:x} marked {}", generation == TELLTALE_GENERATION);
    }
    if found.is_file() && found.size() < 4096 {
        print!(" {:?}", fs::read(path).unwrap().escape_ascii().to_string());
    }
    println!();
    let is_skipped = ["/sys", "/bin", "/usr"].iter().any(|top| path == Path::new(top));
    if found.is_dir() && !is_skipped {
        let mut entries = Vec::from_iter(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        entries.sort();
        entries.iter().for_each(|entry| describe(entry));
    }
}

/// The same for the pipe or FIFO behind a descriptor.
pub fn describe_stream(number: &str) {
    let path = Path::new("/proc/self/fd").join(number);
    let found = fs::metadata(&path).unwrap();
    // SAFETY: reads the string, and writes nothing.
    let xattr_bytes = unsafe { listxattr(c_path(&path).as_ptr(), std::ptr::null_mut(), 0) };
    let is_backdated = found.mtime().min(found.atime()) < TELLTALE_SECONDS;
    println!("stream {:o} {}:{} {is_backdated} {xattr_bytes}", found.mode(), found.uid(), found.gid());
}

//! What one container adds to its volumes, which others may write to as well.
//!
//! No file says who has made it. So a container is charged with the growth of the files that it has
//! open for writing. Other new files count only as far as its processes have done the work for them.

use std::{
    collections::HashMap,
    ffi::CStr,
    os::fd::{AsFd, BorrowedFd},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use rustix::{
    fs::{self, AtFlags, CWD, FileType, Mode, OFlags, Statx},
    io::{Errno, Result},
};

use super::{
    disk::{BLOCK_BYTES, Footprint, birth, open_files, processes, stat},
    scratch::is_tmpfs,
    tree::{self, Visitor},
};

const PAGE_BYTES: u64 = 4096;
/// No file is made with less processor time.
const TIME_FOR_A_FILE: Duration = Duration::from_micros(2);
/// For all the volumes of one container.
const WALK_TIMEOUT: Duration = Duration::from_millis(250);

/// A running container, as far as its volumes go.
pub struct Writer {
    /// Such as `/proc/7/root`.
    pub root: PathBuf,
    /// The mount points of those that it may write to.
    pub volumes: Vec<PathBuf>,
    pub cpu_time: Option<Duration>,
}

/// What was known of a container when it was first measured.
pub struct VolumeGrowth {
    /// From the epoch. Later files are new.
    start: Duration,
    written_bytes: u64,
    cpu_time: Option<Duration>,
    /// By inode, the files that it was seen to write: their bytes at first, and what they have gained.
    open: HashMap<u64, (u64, Footprint)>,
}

impl Writer {
    /// What its processes and their reaped children have written, if that was to the disk of `dir`.
    fn written_bytes(&self, dir: &Path) -> u64 {
        // The kernel counts no writes to a tmpfs apart from those to pipes and sockets.
        let weights: &[_] = match is_tmpfs(dir) {
            true => &[("wchar", 1), ("syscw", PAGE_BYTES)],
            false => &[("write_bytes", 1)],
        };
        let weigh = |line: &str| {
            let (name, count) = line.split_once(": ")?;
            let (_, weight) = weights.iter().find(|(wanted, _)| *wanted == name)?;
            Some(count.parse::<u64>().ok()?.saturating_mul(*weight))
        };
        let counters = processes(&self.root).flat_map(|it| std::fs::read_to_string(it.join("io")));
        counters
            .map(|text| text.lines().filter_map(weigh).sum::<u64>())
            .sum()
    }
}

impl VolumeGrowth {
    /// `dir` is the container's folder. For a blocking thread.
    pub fn begin(writer: &Writer, dir: &Path, start: Duration) -> Self {
        Self {
            start,
            written_bytes: writer.written_bytes(dir),
            cpu_time: writer.cpu_time,
            open: HashMap::new(),
        }
    }

    /// What it has added since the beginning, on the file system of `dir`. For a blocking thread.
    pub fn measure(&mut self, writer: &Writer, dir: &Path) -> Footprint {
        let device = |file: &Statx| (file.stx_dev_major, file.stx_dev_minor);
        let disk = stat(CWD, dir, AtFlags::empty()).map(|folder| device(&folder));
        let on_disk = |target: &PathBuf| {
            let path = writer.root.join(target.strip_prefix("/").unwrap_or(target));
            let volume = fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
            let top = stat(volume.as_fd(), c"", AtFlags::EMPTY_PATH).ok()?;
            (Ok(device(&top)) == disk).then_some((top.stx_mnt_id, volume))
        };
        let volumes: HashMap<_, _> = writer.volumes.iter().filter_map(on_disk).collect();
        if volumes.is_empty() {
            return Footprint::default();
        }
        for (link, file) in open_files(&writer.root) {
            // The mode of the link is that of the descriptor.
            let is_writable =
                || (link.symlink_metadata()).is_ok_and(|it| !it.permissions().readonly());
            if volumes.contains_key(&file.stx_mnt_id) && is_writable() {
                self.note_open(&file);
            }
        }
        let mut added = self.new_files(volumes.values().map(AsFd::as_fd), writer, dir);
        self.open
            .values()
            .for_each(|(_, gained)| added.add(*gained));
        added
    }

    fn note_open(&mut self, file: &Statx) {
        let bytes = file.stx_blocks * BLOCK_BYTES;
        let is_new = birth(file) >= self.start;
        let first = (if is_new { 0 } else { bytes }, Footprint::default());
        let (first, gained) = self.open.entry(file.stx_ino).or_insert(first);
        let amounts = [bytes.saturating_sub(*first), is_new.into()];
        *gained = Footprint::of(file, amounts, self.start);
    }

    fn new_files<'a>(
        &self,
        volumes: impl Iterator<Item = BorrowedFd<'a>>,
        writer: &Writer,
        dir: &Path,
    ) -> Footprint {
        let written = writer.written_bytes(dir).saturating_sub(self.written_bytes);
        let busy = writer
            .cpu_time
            .zip(self.cpu_time)
            .map(|(now, then)| now.saturating_sub(then));
        let most_empty = busy.map_or(0, |time| time.div_duration_f64(TIME_FOR_A_FILE) as u64);
        if written == 0 && most_empty == 0 {
            return Footprint::default();
        }
        let mut walk = NewFiles {
            growth: self,
            deadline: Instant::now() + WALK_TIMEOUT,
            old: 0,
            filled: Footprint::default(),
            empty: Footprint::default(),
        };
        for volume in volumes {
            let _ = tree::walk_at(volume, c".".into(), &mut walk);
        }
        let NewFiles {
            old, filled, empty, ..
        } = walk;
        // What is left unseen of a volume that is mostly new is taken for new as well.
        let is_cut_short = walk.has_seen_enough();
        let within = |found: u64, files: u64, most: u64| match is_cut_short && files > old {
            true => most,
            false => found.min(most),
        };
        let bytes = within(filled.used[0], filled.used[1], written);
        let files = within(filled.used[1], filled.used[1], written / PAGE_BYTES)
            + within(empty.used[1], empty.used[1], most_empty);
        Footprint {
            used: [bytes, files],
            new: [0; 2],
            changed: filled.changed.max(empty.changed),
        }
    }
}

/// Counts the new files that the container was not seen to have open.
struct NewFiles<'a> {
    growth: &'a VolumeGrowth,
    deadline: Instant,
    old: u64,
    /// Regular files with content.
    filled: Footprint,
    empty: Footprint,
}

impl NewFiles<'_> {
    fn count(&mut self, file: &Statx) {
        let start = self.growth.start;
        let found = Footprint::of(file, [file.stx_blocks * BLOCK_BYTES, 1], start);
        let is_file = FileType::from_raw_mode(file.stx_mode.into()).is_file();
        if birth(file) < start || self.growth.open.contains_key(&file.stx_ino) {
            self.old += 1;
        } else if is_file && file.stx_size > 0 {
            self.filled.add(found);
        } else {
            self.empty.add(found);
        }
    }
}

impl Visitor for NewFiles<'_> {
    const NEEDS: Mode = Mode::empty();
    const RESTORES: bool = false;

    fn file(&mut self, parent: BorrowedFd, name: &CStr) -> Result<()> {
        if self.has_seen_enough() {
            return Ok(());
        }
        let file = stat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?;
        if FileType::from_raw_mode(file.stx_mode.into()).is_dir() {
            return Err(Errno::ISDIR);
        }
        self.count(&file);
        Ok(())
    }

    fn directory(&mut self, parent: BorrowedFd, name: &CStr) -> Result<()> {
        stat(parent, name, AtFlags::SYMLINK_NOFOLLOW).map(|folder| self.count(&folder))
    }

    fn has_seen_enough(&self) -> bool {
        Instant::now() > self.deadline
    }
}

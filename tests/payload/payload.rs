//! What containers run in the tests when a shell cannot do it. The arguments are steps, done in
//! order: `payload alloc 20 say ready sleep 60`. The harness builds it, statically linked.

mod files;

use std::{
fs,
    hint::black_box,
    io::{self, Write},
    net::{TcpListener, TcpStream, UdpSocket},
    process, thread,
    time::Duration,
};

unsafe extern "C" {
    safe fn fork() -> i32;
    safe fn setsid() -> i32;
    safe fn clock() -> i64;
    safe fn raise(signal: i32) -> i32;
    fn syscall(number: i64, ...) -> i64;
}

fn number(text: &str) -> f64 {
    text.parse().expect("a number")
}

fn sleep_for_good() -> ! {
    loop {
        thread::park();
    }
}

/// Prints the open descriptors, less the one that the listing itself takes.
fn descriptors() {
    let entries: Vec<_> = fs::read_dir("/proc/self/fd")
        .unwrap()
        .flatten()
        .map(|it| it.path())
        .collect();
    let open = entries.iter().filter(|path| fs::read_link(path).is_ok());
    let names: Vec<_> = open
        .map(|path| path.file_name().unwrap().to_string_lossy())
        .collect();
    println!("{}", names.join(" "));
}

/// `NUMBER[,ARGUMENT...]`; prints `ok` or `errno N`.
fn system_call(text: &str) {
    let mut words = text.split(',').map(|word| word.parse::<i64>().unwrap());
    let [number, a, b, c, d, e, f] = [(); 7].map(|()| words.next().unwrap_or(0));
    // SAFETY: none; the test chooses the call, and this process is there to take the result.
    match unsafe { syscall(number, a, b, c, d, e, f) } {
        -1 => println!(
            "errno {}",
            io::Error::last_os_error().raw_os_error().unwrap()
        ),
        _ => println!("ok"),
    }
}

/// Forks until it is refused or has `most` sleeping children, and prints how many it has.
fn children(most: usize) {
    let made = (0..most).take_while(|_| match fork() {
        0 => sleep_for_good(),
        pid => pid > 0,
    });
    println!("{}", made.count());
}

/// Answers each connection with `hello`, from another thread.
fn listen(address: &str) {
    let listener = TcpListener::bind(address).unwrap();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream.write_all(b"hello\n");
        }
    });
}

fn step(name: &str, mut argument: impl FnMut() -> String) {
    match name {
        "abort" => process::abort(),
        // Mebibytes, touched and kept.
        "alloc" => _ = black_box(vec![1u8; number(&argument()) as usize * (1 << 20)].leak()),
        "children" => children(number(&argument()) as usize),
        "connect" => {
            let mut stream = TcpStream::connect(argument()).unwrap();
            io::copy(&mut stream, &mut io::stdout()).unwrap();
        }
        // Leaves a child in a session of its own, which holds stdout and stderr.
        "daemon" => {
            if fork() == 0 {
                setsid();
                sleep_for_good();
            }
        }
        "describe" => files::describe(argument().as_ref()),
        "describe-stream" => files::describe_stream(&argument()),
        // That many writes of one byte.
        "dribble" => (0..number(&argument()) as usize).for_each(|_| {
            print!("x");
            io::stdout().flush().unwrap();
        }),
        "exit" => process::exit(number(&argument()) as i32),
        "fds" => descriptors(),
        "listen" => listen(&argument()),
        "listen-udp" => std::mem::forget(UdpSocket::bind(argument()).unwrap()),
        "raise" => _ = raise(number(&argument()) as i32),
        "say" => println!("{}", argument()),
        "sleep" => thread::sleep(Duration::from_secs_f64(number(&argument()))),
        // Seconds of processor time.
        "spin" => {
            let end = clock() + (number(&argument()) * 1e6) as i64;
            while clock() < end {}
        }
        "syscall" => system_call(&argument()),
        "vandalize" => files::vandalize(number(&argument()) as u64),
        _ => panic!("no step is called {name}"),
    }
}

fn main() {
    let mut words = std::env::args().skip(1);
    while let Some(name) = words.next() {
        step(&name, || words.next().expect("an argument"));
    }
}

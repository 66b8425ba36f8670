//! The `sortie` command.

/// An engine allocates on one thread what it frees on another, and must give memory back after a
/// burst. The system's allocator is slow at the first, and does not do the second.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    sortie::main()
}

//! The `unmoor` binary.

/// The system's allocator took a fifth of a busy server's time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    unmoor::cli::main()
}

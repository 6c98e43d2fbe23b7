//! The `unmoor` binary.

fn main() -> std::process::ExitCode {
    unmoor::cli::main()
}

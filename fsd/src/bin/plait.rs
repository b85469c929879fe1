//! The `plait` command.

fn main() -> std::process::ExitCode {
    plaitfs::cli::main()
}

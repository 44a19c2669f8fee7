//! The `snowshed` command.

fn main() -> std::process::ExitCode {
    snowshed::cli::main()
}

//! The `snowshed` command.

/// A load makes many small allocations, which took the system's allocator a third of its time.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    snowshed::cli::main()
}

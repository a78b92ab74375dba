//! The `allhands` command.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let program = env::current_exe().unwrap_or_else(|_| "allhands".into());
    allhands::cli::main(&[program.into()], env::args_os().skip(1).collect()).into()
}

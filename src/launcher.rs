//! `trainer` and `evaluator` only start the `dawnwatch` beside them, so that one program is linked and installed.

use std::io;
use std::process::{Command, ExitCode};

pub fn launch(program: &str) -> ExitCode {
    run(program).unwrap_or_else(|error| {
        eprintln!("{program}: error: cannot start the dawnwatch command beside this one ({error}); install it again");
        ExitCode::FAILURE
    })
}

fn run(program: &str) -> io::Result<ExitCode> {
    let name = format!("dawnwatch{}", std::env::consts::EXE_SUFFIX);
    let mut command = Command::new(std::env::current_exe()?.canonicalize()?.with_file_name(name));
    command.arg(program).args(std::env::args_os().skip(1));
    #[cfg(unix)]
    return Err(std::os::unix::process::CommandExt::exec(&mut command));
    #[cfg(not(unix))]
    Ok(ExitCode::from(command.status()?.code().and_then(|code| u8::try_from(code).ok()).unwrap_or(1)))
}

#[path = "../launcher.rs"]
mod launcher;

fn main() -> std::process::ExitCode {
    if cfg!(wheel) { launcher::launch("trainer") } else { dawnwatch::trainer() }
}

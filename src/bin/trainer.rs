fn main() -> std::process::ExitCode {
    dawnwatch::trainer()
}

fn main() -> std::process::ExitCode {
    dawnwatch::dawnwatch()
}

fn main() -> std::process::ExitCode {
    dawnwatch::evaluator()
}

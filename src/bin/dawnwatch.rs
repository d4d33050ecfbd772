fn main() -> std::process::ExitCode {
    dawnwatch::main()
}

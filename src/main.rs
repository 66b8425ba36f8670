fn main() -> std::process::ExitCode {
    sortie::main()
}

fn main() -> std::process::ExitCode {
    sortie::oci_main()
}

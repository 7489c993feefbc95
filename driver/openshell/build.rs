//! Compiles the gateway's protocol.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=compute_driver.proto");
    #[cfg(feature = "server")]
    tonic_prost_build::configure().compile_fds(protox::compile(["compute_driver.proto"], ["."])?)?;
    Ok(())
}

//! Prints the seconds that each of COUNT execs of `true` takes through the library: `time-execs SANDBOX COUNT`.

use anyhow::{Context, ensure};
use berth::{Berth, Exec};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let argument = |index| std::env::args().nth(index).context("usage: time-execs SANDBOX COUNT");
    let sandbox = Berth::from_env()?.open(&argument(1)?.parse()?)?;
    for _ in 0..argument(2)?.parse()? {
        let began = std::time::Instant::now();
        ensure!(sandbox.spawn(Exec::new(["/bin/true"])).await?.wait().await?.success());
        println!("{}", began.elapsed().as_secs_f64());
    }
    Ok(())
}

//! Prints the seconds that each of COUNT execs takes through the library, with its output collected:
//! `time-execs SANDBOX COUNT COMMAND...`.

use anyhow::{bail, ensure};
use berth::{Berth, Exec};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, name, count, command @ ..] = &arguments[..] else { bail!("usage: time-execs SANDBOX COUNT COMMAND...") };
    let sandbox = Berth::from_env()?.open(&name.parse()?)?;
    for _ in 0..count.parse()? {
        let began = std::time::Instant::now();
        ensure!(sandbox.spawn(Exec::new(command.to_vec())).await?.output().await?.status.success());
        println!("{}", began.elapsed().as_secs_f64());
    }
    Ok(())
}

//! The helper's life: it confines itself, and does its keeper's jobs until that is gone.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;
use std::sync::Arc;

use berth_model::Secret;
use berth_protocol::Frame;
use berth_runtime::fd::Fd;
use berth_runtime::link::Link;
use berth_vmm::confine::{self, Profile};
use berth_vmm::control;
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use tokio::io::Interest;
use tokio::sync::watch;

use crate::exchange::Exchange;
use crate::greeting::GreetingReader;
use crate::http::Failure;
use crate::job::{Config, Job, Report, receive, send};
use crate::system::system_authorities;
use crate::tls::Tls;

/// Past this the helper dies, and its keeper starts another.
const MAX_MEMORY: u64 = 1 << 30;

#[derive(Default)]
struct Helper {
    /// They are read before the helper is confined.
    system_authorities: Vec<u8>,
    secrets: watch::Sender<Arc<[Secret]>>,
    tls: watch::Sender<Option<Arc<Tls>>>,
}

/// Standard input is the socket on which jobs come. Standard error tells why it could not start.
pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("the helper for secrets has failed: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<(), Failure> {
    prctl::set_name(c"berth-secrets")?;
    // So no core dump has a value.
    prctl::set_dumpable(false)?;
    setrlimit(Resource::RLIMIT_DATA, MAX_MEMORY, MAX_MEMORY)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let helper = Arc::new(Helper { system_authorities: system_authorities()?, ..Helper::default() });
    confine::apply(Profile::Secrets)?;
    // A panic's message may quote a value. The keeper sees the job's link close.
    std::panic::set_hook(Box::new(|_| {}));
    runtime.block_on(async {
        let jobs = Fd::new(io::stdin().as_fd().try_clone_to_owned()?)?;

        loop {
            match jobs.when(Interest::READABLE, |socket| control::receive(socket)).await {
                Ok((job, sockets)) => _ = tokio::spawn(helper.clone().work(job, sockets)),
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
                Err(error) => return Err(error.into()),
            }
        }
    })
}

impl Helper {
    /// A failure closes the job's link, which is how the keeper learns of it.
    async fn work(self: Arc<Self>, job: Job, sockets: Vec<OwnedFd>) -> Result<(), Failure> {
        let mut sockets = sockets.into_iter();
        let mut socket = || Fd::new(sockets.next().ok_or(io::ErrorKind::InvalidInput)?);
        let link = Link::new(socket()?);
        match job {
            Job::Configure => self.configure(link).await,
            Job::Inspect => inspect(link).await,
            Job::Serve => self.serve(link, socket()?, socket()?).await,
        }
    }

    async fn configure(&self, mut link: Link) -> Result<(), Failure> {
        let Some(config) = receive::<Config>(&mut link.reader).await? else { return Ok(()) };
        let outcome = Tls::new(&config, &self.system_authorities).map(|tls| {
            self.tls.send_replace(Some(Arc::new(tls)));
            self.secrets.send_replace(config.secrets.into());
        });
        Ok(send(&mut link.writer, &outcome.map_err(|error| error.to_string())).await?)
    }

    async fn serve(&self, mut link: Link, mut guest: Fd, server: Fd) -> Result<(), Failure> {
        let Some(target) = receive(&mut link.reader).await? else { return Ok(()) };
        let tls = self.tls.borrow().clone().ok_or("there is no configuration yet")?;
        let (exchange, mut reports) = Exchange::new(target, self.secrets.subscribe());
        let carry = async {
            let served = tls.serve(exchange, guest.clone(), server).await;
            // Closing a socket with bytes in it would reset the connection.
            let drained = async { guest.shut_write().and(tokio::io::copy(&mut guest, &mut tokio::io::sink()).await) };
            served.and(drained.await.map(drop).map_err(Into::into))
        };
        let until_cancelled = async {
            tokio::select! {
                served = carry => served,
                _ = link.reader.next() => Ok(()),
            }
        };
        let tell = async {
            while let Some(report) = reports.recv().await {
                send(&mut link.writer, &Ok::<_, String>(report)).await?;
            }
            io::Result::Ok(())
        };
        let (served, told) = tokio::join!(until_cancelled, tell);
        told?;
        if let Err(error) = served {
            send(&mut link.writer, &Err::<Report, _>(error.to_string())).await?;
        }
        Ok(())
    }
}

async fn inspect(mut link: Link) -> Result<(), Failure> {
    let mut reader = GreetingReader::default();
    while let Frame::Input(piece) = link.next().await? {
        send(&mut link.writer, &reader.read(&piece)).await?;
    }
    Ok(())
}

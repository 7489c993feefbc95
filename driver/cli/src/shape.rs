//! The options that make a sandbox, and what they mean to the library.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context as _, Result};
use berth_client::user_input::{self, Mount};
use berth_client::{
    Changes, Client, Cpus, EngineChoice, HOST_ALIAS_ADDRESS, Limit, LogLevel, Name, Network, OnExpire, Options, Port,
    Rule, check_options, secrets, text,
};
use clap::{Args, ValueEnum};

#[derive(Debug, Args)]
pub struct Context {
    /// Set a variable; a bare name passes on this shell's value
    #[arg(short, long, value_name = "K=V")]
    env: Vec<String>,
    /// Set the variables in a file of Docker's format, in which quotes are part of a value
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Set the variables in a .env file, with its quotes, comments and `export`
    #[arg(long, value_name = "FILE")]
    dotenv: Vec<PathBuf>,
    /// The working folder
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<String>,
    /// A name or a number, with an optional :GROUP
    #[arg(short, long)]
    pub user: Option<String>,
}

impl Context {
    pub fn variables(&self) -> berth_client::Result<Vec<(String, String)>> {
        let mut variables = Vec::new();
        for path in &self.env_file {
            variables.extend(user_input::env_file(path)?);
        }
        for path in &self.dotenv {
            variables.extend(user_input::dotenv_file(path)?);
        }
        for pair in &self.env {
            variables.extend(user_input::variable(pair)?);
        }
        Ok(variables)
    }
}

// The options that `update` has too. A doc comment here would become the first line of its help.
#[derive(Debug, Args)]
pub struct Changeable {
    /// CPUs, up to 32; a fraction limits what the processes use [default: 1]
    #[arg(long, value_name = "N")]
    cpus: Option<Cpus>,
    /// The guest's memory [default: 512M]
    #[arg(short, long, value_name = "SIZE", value_parser = text::size)]
    memory: Option<u64>,
    /// The size of the writable disk [default: 4G]
    #[arg(long, value_name = "SIZE", value_parser = text::size)]
    disk: Option<u64>,
    /// Lead a host port, on loopback unless an address is given, to a guest port
    #[arg(short, long, value_name = "[ADDRESS:]HOST:GUEST[/udp]")]
    publish: Vec<Port>,
    /// What the guest can reach [default: public]
    #[arg(long, alias = "network", value_name = "none|public")]
    net: Option<Network>,
    /// Reach only these: a name, *.name, an address, a CIDR range, or `public` for every public address
    #[arg(long, value_name = "[udp:]HOST[:PORT]")]
    allow: Vec<Rule>,
    /// Never reach these, whatever is allowed
    #[arg(long, value_name = "[udp:]HOST[:PORT]|none")]
    deny: Vec<Rule>,
    /// Keep the value of the variable NAME on the host, and put it into the guest's HTTPS requests to these hosts
    #[arg(long, value_name = "NAME@HOST[:PORT][,HOST…]")]
    secret: Vec<String>,
    /// Let the authorities in this PEM file vouch for the secrets' hosts
    #[arg(long, value_name = "FILE")]
    secret_ca: Vec<PathBuf>,
    /// Attach a label
    #[arg(short, long, value_name = "K=V")]
    label: Vec<String>,
    /// Expire after this long, counted from now and from each later start
    #[arg(long, value_name = "TIME|none", value_parser = limit)]
    ttl: Option<Duration>,
    /// Expire after this long with no client attached and no byte moved
    #[arg(long, value_name = "TIME|none", value_parser = limit)]
    idle: Option<Duration>,
    /// What expiry does. An exec, a copy or SSH wakes a sandbox that has `suspend` [default: stop]
    #[arg(long, value_name = "stop|suspend|remove")]
    on_expire: Option<OnExpire>,
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .or(humantime::parse_duration(text).ok())
        .filter(|time| !time.is_zero())
        .ok_or("write a time such as 30s or 5m")
}

/// Zero for none. A written zero is refused, since a budget that has run out must not lift the limit.
fn limit(text: &str) -> Result<Duration, &'static str> {
    if text.eq_ignore_ascii_case("none") {
        return Ok(Duration::ZERO);
    }
    duration(text).map_err(|_| "write a time such as 30s, 10m or 1h, or none")
}

impl Changeable {
    /// A secret's value is looked for in `variables` before this process's.
    pub fn changes(self, variables: &[(String, String)]) -> Result<Changes> {
        let secret = |text: &String| secrets::from_variables(text, variables);
        let label = |text: &String| {
            text.split_once('=').map_or((text.clone(), String::new()), |(key, value)| (key.into(), value.into()))
        };
        Ok(Changes {
            ttl: self.ttl,
            idle: self.idle,
            on_expire: self.on_expire,
            network: user_input::network(self.net, self.allow)?,
            deny: user_input::denials(self.deny)?,
            publish: self.publish,
            secrets: self.secret.iter().map(secret).collect::<Result<_, _>>()?,
            secret_authorities: Some(secrets::authorities(&self.secret_ca)?).filter(|all| !all.is_empty()),
            labels: self.label.iter().map(label).collect(),
            cpus: self.cpus,
            memory: self.memory,
            disk: self.disk,
            ..Changes::default()
        })
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
enum Pull {
    Always,
    #[default]
    Missing,
    Never,
}

#[derive(Debug, Args)]
pub struct Shape {
    #[command(flatten)]
    changeable: Changeable,
    #[command(flatten)]
    context: Context,
    /// Share a host folder or file; or mount the volume of a bare name that is nothing here, and make it if need be
    #[arg(short, long, value_name = "HOST|NAME:GUEST[:ro]", value_parser = user_input::share_or_volume)]
    volume: Vec<Mount>,
    /// The same by Docker's longer spelling
    #[arg(long, value_name = "type=volume|bind|tmpfs,src=…,dst=…[,ro]", value_parser = user_input::mount)]
    mount: Vec<Mount>,
    /// Mount an empty folder in the guest's memory
    #[arg(long, value_name = "GUEST[:OPTIONS]", value_parser = user_input::tmpfs)]
    tmpfs: Vec<Mount>,
    /// Let only shares, volumes and --tmpfs be written
    #[arg(long)]
    read_only: bool,
    /// The size of /dev/shm [default: 40% of the memory]
    #[arg(long, value_name = "SIZE", value_parser = text::size)]
    shm_size: Option<u64>,
    /// Limit a resource of each process, such as nofile=1024:4096
    #[arg(long, value_name = "NAME=SOFT[:HARD]")]
    ulimit: Vec<Limit>,
    /// [default: the sandbox's name]
    #[arg(long, value_name = "NAME", value_parser = user_input::host_name)]
    hostname: Option<String>,
    /// Add a line to /etc/hosts; the address may be host-gateway
    #[arg(long, value_name = "NAME:ADDRESS", value_parser = hosts_line)]
    add_host: Vec<String>,
    /// Look the guest's names up at this server [default: the host's]
    #[arg(long, value_name = "ADDRESS")]
    dns: Vec<IpAddr>,
    /// Try short names in this domain, or with `.` in none [default: the host's]
    #[arg(long, value_name = "DOMAIN", value_parser = text::host_name)]
    dns_search: Vec<String>,
    /// Dial through this HTTP or SOCKS5 proxy, except for what is in NO_PROXY
    #[arg(long, value_name = "URL|none")]
    proxy: Option<String>,
    /// Make the guest trust the authorities in this PEM file, such as a company's
    #[arg(long, value_name = "FILE")]
    trust_ca: Vec<PathBuf>,
    /// What the main process gets on a stop [default: the image's, or TERM]
    #[arg(long, value_name = "SIGNAL", value_parser = text::signal)]
    stop_signal: Option<u8>,
    /// When to ask the image's registry
    #[arg(long, value_name = "WHEN", default_value = "missing", ignore_case = true)]
    pull: Pull,
    /// [default: auto]
    #[arg(long, value_name = "auto|kvm|emulated")]
    engine: Option<EngineChoice>,
    /// Boot this vmlinux
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// Use no boot template
    #[arg(long)]
    cold: bool,
    /// How much its keeper logs at every start: off, error, warn, info, debug or trace [default: BERTH_LOG, or info]
    #[arg(long, value_name = "LEVEL")]
    log_level: Option<LogLevel>,
    /// How much the host keeps of what detached and abandoned processes write [default: 256M]
    #[arg(long, value_name = "SIZE", value_parser = text::size)]
    keep_output: Option<u64>,
}

fn hosts_line(text: &str) -> Result<String> {
    let usage = "write NAME:ADDRESS, such as db:192.0.2.7";
    let (name, address) = text.split_once([':', '=']).context(usage)?;
    let address: IpAddr = match address {
        "host-gateway" => HOST_ALIAS_ADDRESS.into(),
        _ => address.trim_matches(['[', ']']).parse().context(usage)?,
    };
    Ok(format!("{address}\t{}", text::host_name(name)?))
}

impl Shape {
    pub fn pull(&self) -> berth_client::Pull {
        match self.pull {
            Pull::Always => berth_client::Pull::Always,
            Pull::Missing => berth_client::Pull::Missing,
            Pull::Never => berth_client::Pull::Never,
        }
    }

    pub fn options(self, client: &Client, name: Option<Name>) -> Result<Options> {
        let env = self.context.variables()?;
        let defaults = self.changeable.changes(&env)?.into_options(client.options());
        let mut options = Options {
            name,
            env,
            workdir: self.context.workdir,
            user: self.context.user,
            hostname: self.hostname,
            engine: self.engine.unwrap_or(defaults.engine),
            kernel: self.kernel,
            cold: self.cold,
            stop_signal: self.stop_signal,
            log_level: self.log_level,
            keep_output: self.keep_output,
            shm_size: self.shm_size,
            limits: self.ulimit,
            read_only: self.read_only,
            dns: self.dns,
            dns_search: self.dns_search,
            proxy: self.proxy.map_or(Ok(defaults.proxy.clone()), |url| user_input::proxy(&url))?,
            authorities: secrets::authorities(&self.trust_ca)?,
            ..defaults
        };
        options.fixtures.hosts = self.add_host;
        for mount in [self.volume, self.mount, self.tmpfs].concat() {
            match mount {
                Mount::Share(share) => options.volumes.push(share),
                Mount::Volume(volume) => options.named_volumes.push(volume),
                Mount::Tmpfs(tmpfs) => options.tmpfs.push(tmpfs),
            }
        }
        check_options(&options)?;
        options.check_new_secrets()?;
        Ok(options)
    }
}

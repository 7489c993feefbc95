//! What a caller over TCP may ask for. The operator's own settings are always allowed.

use std::net::{IpAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use berth_client::image::Source;
use berth_client::{
    Changes, Client, Code, Engine, EngineChoice, Error, Options, Pull, Result, Rule, Spec, is_public, resolve_engine,
};
use berth_runtime::interfaces::own_addresses;
use clap::Args;

#[derive(Debug, Clone, Default, Args)]
pub struct Permits {
    /// Let callers over TCP share what is in this folder
    #[arg(long, value_name = "DIR", requires = "listen")]
    pub allow_share: Vec<PathBuf>,
    /// Let them use images from the host's files and its Docker
    #[arg(long, requires = "listen")]
    pub allow_image_files: bool,
    /// Let them choose a kernel, or the emulated engine
    #[arg(long, requires = "listen")]
    pub allow_kernels: bool,
    /// Let them publish ports on the host
    #[arg(long, requires = "listen")]
    pub allow_ports: bool,
    /// Let them use the value of this variable as a secret
    #[arg(long, value_name = "NAME", requires = "listen")]
    pub allow_variable: Vec<String>,
    /// Let their sandboxes and pulls reach private addresses and the host
    #[arg(long, requires = "listen")]
    pub allow_private: bool,
}

fn refuse<T>(what: impl std::fmt::Display, option: &str) -> Result<T> {
    Err(Error::new(
        Code::NotAllowed,
        format!("a remote caller may not use {what}; the operator can allow it with {option}"),
    ))
}

impl Permits {
    /// `path` has no links in it, or else it is checked again once it has none.
    pub fn check_share(&self, path: &Path) -> Result {
        let climbs = path.components().any(|part| part == std::path::Component::ParentDir);
        if !climbs && self.allow_share.iter().any(|folder| path.starts_with(folder)) {
            return Ok(());
        }
        refuse("that folder of the host", "--allow-share")
    }

    pub fn check_shares(&self, options: &Options) -> Result {
        options.volumes.iter().try_for_each(|share| self.check_share(&share.host))
    }

    pub fn check_variable(&self, name: &str) -> Result {
        if self.allow_variable.iter().any(|allowed| allowed == name) {
            return Ok(());
        }
        refuse(format_args!("the host's variable {name}"), "--allow-variable")
    }

    fn check_private(&self, what: impl std::fmt::Display) -> Result {
        if self.allow_private { Ok(()) } else { refuse(what, "--allow-private") }
    }

    fn check_rules(&self, rules: &[Rule]) -> Result {
        let own = own_addresses()?;
        match rules.iter().find(|rule| rule.opens_private(&own)) {
            Some(rule) => self.check_private(format_args!("{rule}, which is not all public")),
            None => Ok(()),
        }
    }

    fn check_ports(&self, has_ports: bool) -> Result {
        if has_ports && !self.allow_ports { refuse("the host's ports", "--allow-ports") } else { Ok(()) }
    }

    pub fn check_changes(&self, changes: &Changes) -> Result {
        self.check_ports(!changes.publish.is_empty())?;
        changes.network.iter().try_for_each(|network| self.check_rules(&network.allow))
    }

    pub fn check_options(&self, client: &Client, options: &Options) -> Result {
        self.check_shares(options)?;
        self.check_ports(!options.ports.is_empty())?;
        self.check_rules(&options.network.allow)?;
        if !options.dns.is_empty() || options.proxy != client.settings().proxy {
            self.check_private("a resolver or a proxy of its own choice")?;
        }
        let is_weaker = options.engine == EngineChoice::Emulated
            && resolve_engine(client.host(), client.settings().engine)?.0 != Engine::Emulated;
        if (options.kernel.is_some() || is_weaker) && !self.allow_kernels {
            return refuse("another kernel or engine", "--allow-kernels");
        }
        Ok(())
    }

    /// For a restore of a snapshot with this spec, whose secrets may take their values from the server's variables.
    pub fn check_saved_secrets(&self, client: &Client, saved: &Spec) -> Result {
        client.variables_for_secrets(saved)?.iter().try_for_each(|name| self.check_variable(name))
    }

    /// Returns how it may be pulled. It blocks.
    pub fn check_image(&self, client: &Client, source: &Source, pull: Pull) -> Result<Pull> {
        match source {
            Source::Builtin => Ok(pull),
            Source::Local { .. } | Source::Engine(_) if self.allow_image_files => Ok(pull),
            Source::Local { .. } | Source::Engine(_) => refuse("the host's image files", "--allow-image-files"),
            Source::Named(_) if pull == Pull::Never || self.allow_private => Ok(pull),
            Source::Named(_) if pull == Pull::Missing && client.images().find(source)?.is_some() => Ok(Pull::Never),
            Source::Named(reference) => self.check_registry(&reference.registry).map(|()| pull),
        }
    }

    fn check_registry(&self, registry: &str) -> Result {
        let has_port = registry.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        let address = if has_port { registry.into() } else { format!("{registry}:443") };
        let addresses: Vec<IpAddr> = match address.to_socket_addrs() {
            Ok(found) => found.map(|address| address.ip().to_canonical()).collect(),
            // Only the operator's mirror or proxy can then lead to it.
            Err(_) => return Ok(()),
        };
        let own = own_addresses()?;
        if addresses.into_iter().all(|address| is_public(address, &own)) {
            return Ok(());
        }
        self.check_private(format_args!("the registry {registry}, whose address is private"))
    }
}

//! Makes programs trust a sandbox's authorities.
//!
//! Variables lead them to files in memory. The image's own store stays as it is, so no commit has the authorities,
//! and neither a read-only root nor an update of the store is in the way.

use anyhow::{Context, Result};
use berth_protocol::{SYSTEM_BUNDLES, Trust};

use crate::files::{put, read_text};

/// All that is trusted.
const BUNDLE: &str = "/dev/berth/bundle.pem";
/// What is trusted beside the system's authorities.
const ADDED: &str = "/dev/berth/authorities.pem";
const APT_CONFIG: &str = "/dev/berth/apt.conf";
const BUNDLE_VARIABLES: [&str; 4] = ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO"];
const ADDED_VARIABLE: &str = "NODE_EXTRA_CA_CERTS";

/// Returns the variables that go on top of `env`. What the files that `env` names have stays trusted.
pub fn install(trust: Trust, env: &[(String, String)]) -> Result<Vec<(String, String)>> {
    let named = |variable: &str| env.iter().rfind(|(name, _)| name == variable).map(|(_, path)| read_text(path));
    let system = SYSTEM_BUNDLES.into_iter().map(read_text).find(|bundle| !bundle.is_empty());
    let mut bundle = vec![trust.authorities.clone(), system.unwrap_or(trust.system_authorities)];
    for text in BUNDLE_VARIABLES.into_iter().filter_map(named) {
        if !bundle.contains(&text) {
            bundle.push(text);
        }
    }
    let added = [trust.authorities, named(ADDED_VARIABLE).unwrap_or_default()];
    let apt = format!("Acquire::https::CAInfo \"{BUNDLE}\";\n");
    for (path, text) in [(BUNDLE, bundle.join("\n")), (ADDED, added.join("\n")), (APT_CONFIG, apt)] {
        // Programs may be reading it.
        replace(path, &text).with_context(|| format!("writing {path}"))?;
    }

    let mut variables = Vec::from(BUNDLE_VARIABLES.map(|name| (name, BUNDLE)));
    variables.push((ADDED_VARIABLE, ADDED));
    if named("APT_CONFIG").is_none() {
        variables.push(("APT_CONFIG", APT_CONFIG));
    }
    Ok(variables.into_iter().map(|(name, path)| (name.into(), path.into())).chain(trust.placeholders).collect())
}

/// Unlike [`put`], it leaves no moment without the file.
fn replace(path: &str, text: &str) -> std::io::Result<()> {
    let new = format!("{path}.new");
    put(&new, 0o644, text)?;
    std::fs::rename(new, path)
}

//! A local Docker or Podman engine, asked over its Unix socket.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use crate::digest::Digest;
use crate::error::{Error, malformed};
use crate::oci::MAX_DOCUMENT;
use crate::reference::Reference;

fn socket() -> Result<PathBuf, Error> {
    let unreachable = |why: &str| Error::Unreachable("a Docker or Podman engine".into(), why.into());
    if let Some(host) = ["DOCKER_HOST", "CONTAINER_HOST"].into_iter().find_map(|name| std::env::var(name).ok()) {
        return host
            .strip_prefix("unix://")
            .map(Into::into)
            .ok_or_else(|| unreachable("DOCKER_HOST must begin with unix://"));
    }
    let own = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    let folders = own.into_iter().chain(["/run".into()]);
    let mut sockets = folders.flat_map(|folder| [folder.join("docker.sock"), folder.join("podman/podman.sock")]);
    sockets.find(|path| path.exists()).ok_or_else(|| unreachable("none is running; start one, or set DOCKER_HOST"))
}

/// HTTP/1.0 gets a body that simply ends with the connection.
fn get(image: &Reference, what: &str) -> Result<impl Read + Send + use<>, Error> {
    let path = socket()?;
    let ask = || {
        let mut engine = UnixStream::connect(&path)?;
        engine.set_read_timeout(Some(Duration::from_secs(300)))?;
        engine.write_all(format!("GET /images/{image}/{what} HTTP/1.0\r\nHost: engine\r\n\r\n").as_bytes())?;
        let mut response = BufReader::new(engine);
        let head =
            response.by_ref().take(64 << 10).lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        head.collect::<std::io::Result<Vec<_>>>().map(|head| (head, response))
    };
    let unreachable = |why: String| Error::Unreachable(format!("the engine at {}", path.display()), why);
    let (head, body) = ask().map_err(|error| unreachable(error.to_string()))?;
    match head.first().and_then(|line| line.split(' ').nth(1)) {
        Some("200") => Ok(body),
        Some("404") => Err(Error::NotFound(format!("{image} in the local engine"))),
        status => Err(unreachable(format!("it answered with status {}", status.unwrap_or("none")))),
    }
}

/// What the engine calls this image's content now.
pub fn id(image: &Reference) -> Result<Digest, Error> {
    #[derive(serde::Deserialize)]
    struct Inspected {
        #[serde(rename = "Id")]
        id: String,
    }
    let inspected: Inspected = serde_json::from_reader(get(image, "json")?.take(MAX_DOCUMENT)).map_err(malformed)?;
    format!("sha256:{}", inspected.id.trim_start_matches("sha256:")).try_into().map_err(malformed)
}

/// The image as `docker save` writes it.
pub fn export(image: &Reference) -> Result<impl Read + Send, Error> {
    get(image, "get")
}

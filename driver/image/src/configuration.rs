//! All of how an image wants to be run, and the Dockerfile instructions that change it.

use berth_model::{Error, Result, text};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

const INSTRUCTIONS: &str = "CMD, ENTRYPOINT, ENV, EXPOSE, LABEL, STOPSIGNAL, USER, VOLUME or WORKDIR";

/// How an image wants to be run.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Config {
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub env: Option<Vec<String>>,
    pub working_dir: Option<String>,
    pub user: Option<String>,
    pub stop_signal: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Configuration {
    /// What berth itself acts on.
    #[serde(flatten)]
    pub config: Config,
    /// The rest, such as labels and exposed ports, which is kept for `save` and `push`.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl Configuration {
    /// Obeys lines of a Dockerfile. Variables in them are not expanded.
    pub fn change(&mut self, lines: &[impl AsRef<str>]) -> Result {
        // As there, a new entrypoint does away with a command that was inherited.
        let (entrypoint, command) = (self.config.entrypoint.take(), self.config.cmd.take());
        lines.iter().try_for_each(|line| self.obey(line.as_ref()))?;
        if self.config.entrypoint.is_none() {
            self.config.entrypoint = entrypoint;
            self.config.cmd = self.config.cmd.take().or(command);
        }
        Ok(())
    }

    fn obey(&mut self, line: &str) -> Result {
        let (instruction, argument) = line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
        let argument = argument.trim();
        let bad = |why: &str| Error::invalid(format!("cannot apply {line:?}: {why}"));
        let pairs = || pairs(argument).ok_or_else(|| bad("write NAME=VALUE, with quotes around any spaces"));
        match instruction.to_ascii_uppercase().as_str() {
            "CMD" | "ENTRYPOINT" | "ENV" | "EXPOSE" | "LABEL" | "STOPSIGNAL" | "USER" | "VOLUME" | "WORKDIR"
                if argument.is_empty() =>
            {
                return Err(bad("it needs an argument"));
            }
            "CMD" => self.config.cmd = Some(command(argument)),
            "ENTRYPOINT" => self.config.entrypoint = Some(command(argument)),
            "ENV" => pairs()?.iter().for_each(|(name, value)| self.set_variable(name, value)),
            "LABEL" => pairs()?.into_iter().for_each(|(name, value)| self.insert("Labels", name, value.into())),
            "USER" => self.config.user = Some(argument.into()),
            "STOPSIGNAL" => self.config.stop_signal = Some(text::signal(argument).map(|_| argument.into())?),
            "WORKDIR" => {
                let present = std::path::Path::new("/").join(self.config.working_dir.as_deref().unwrap_or("/"));
                self.config.working_dir = Some(present.join(argument).display().to_string());
            }
            "VOLUME" => {
                let words = || argument.split_whitespace().map(Into::into).collect();
                let folders: Vec<String> = serde_json::from_str(argument).unwrap_or_else(|_| words());
                folders.into_iter().for_each(|folder| self.insert("Volumes", folder, json!({})));
            }
            "EXPOSE" => {
                for port in argument.split_whitespace() {
                    let port = exposed(port).ok_or_else(|| bad("write a port such as 80 or 53/udp"))?;
                    self.insert("ExposedPorts", port, json!({}));
                }
            }
            _ => return Err(bad(&format!("begin it with {INSTRUCTIONS}"))),
        }
        Ok(())
    }

    pub fn set_variable(&mut self, name: &str, value: &str) {
        let env = self.config.env.get_or_insert_default();
        env.retain(|pair| pair.split('=').next() != Some(name));
        env.push(format!("{name}={value}"));
    }

    fn insert(&mut self, field: &str, key: String, value: Value) {
        let object = self.other.entry(field).or_insert(Value::Null);
        if !object.is_object() {
            *object = json!({});
        }
        object[key] = value;
    }
}

/// A JSON array, or else a line for the shell.
fn command(argument: &str) -> Vec<String> {
    serde_json::from_str(argument).unwrap_or_else(|_| vec!["/bin/sh".into(), "-c".into(), argument.into()])
}

/// `A=b C="d e"`, or the older `A b c`.
fn pairs(argument: &str) -> Option<Vec<(String, String)>> {
    if let Some((name, value)) = argument.split_once(char::is_whitespace).filter(|(name, _)| !name.contains('=')) {
        return Some(vec![(name.into(), value.trim().into())]);
    }
    let pair = |word: &String| {
        let (name, value) = word.split_once('=').filter(|(name, _)| !name.is_empty())?;
        Some((name.into(), value.into()))
    };
    shlex::split(argument)?.iter().map(pair).collect()
}

fn exposed(port: &str) -> Option<String> {
    let port = port.to_ascii_lowercase();
    let (number, protocol) = port.split_once('/').unwrap_or((&port, "tcp"));
    ["tcp", "udp", "sctp"].contains(&protocol).then_some(format!("{}/{protocol}", number.parse::<u16>().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changed(lines: &[&str]) -> Value {
        let mut configuration: Configuration =
            serde_json::from_value(json!({ "Env": ["A=0"], "Cmd": ["old"], "WorkingDir": "/a", "Labels": null }))
                .unwrap();
        configuration.change(lines).unwrap();
        serde_json::to_value(configuration).unwrap()
    }

    #[test]
    fn instructions_are_read_as_in_a_dockerfile() {
        assert_eq!(changed(&["env A=1 B='x y'", "ENV C d e"])["Env"], json!(["A=1", "B=x y", "C=d e"]));
        assert_eq!(changed(&[r#"CMD ["a", "b c"]"#])["Cmd"], json!(["a", "b c"]));
        assert_eq!(changed(&["ENTRYPOINT a b"])["Entrypoint"], json!(["/bin/sh", "-c", "a b"]));
        assert_eq!(changed(&["ENTRYPOINT a"])["Cmd"], json!(null));
        assert_eq!(changed(&[r#"CMD ["new"]"#, "ENTRYPOINT a"])["Cmd"], json!(["new"]));
        assert_eq!(changed(&["USER a"])["Cmd"], json!(["old"]));
        assert_eq!(changed(&["WORKDIR b"])["WorkingDir"], "/a/b");
        assert_eq!(changed(&["EXPOSE 80 53/UDP"])["ExposedPorts"], json!({ "80/tcp": {}, "53/udp": {} }));
        assert_eq!(changed(&["LABEL a=b"])["Labels"], json!({ "a": "b" }));
    }

    #[test]
    fn what_is_no_instruction_is_refused() {
        for line in ["RUN make", "ENV", "ENV A", "ENV A='b", "EXPOSE http", "STOPSIGNAL NONE", ""] {
            assert!(Configuration::default().change(&[line]).is_err(), "{line}");
        }
    }
}

//! `--format`: the part of Go's templates that Docker's users write.
//!
//! An action is a path of fields, `json` and a path, `index` and a path and a key, or `.Label` and a key. A field is
//! named as in the JSON, in any letter case and with or without its underscores.

use std::str::FromStr;

use anyhow::{Result, anyhow, bail};
use berth_client::text::plain;
use serde_json::Value;

const USAGE: &str = r#"berth knows {{.Field}}, {{json .Field}}, {{index .Field "KEY"}} and {{.Label "KEY"}}; for more, use --json and jq"#;

#[derive(Debug, Clone)]
pub struct Template {
    parts: Vec<Part>,
    /// It began with `table`, so it gets a header and its tabs line up.
    pub is_table: bool,
}

#[derive(Debug, Clone)]
enum Part {
    Text(String),
    Action(Action),
}

#[derive(Debug, Clone)]
struct Action {
    fields: Vec<String>,
    key: Option<String>,
    as_json: bool,
}

impl FromStr for Template {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = if text == "json" { "{{json .}}" } else { text };
        let is_table = text.starts_with("table ");
        let mut rest = text.strip_prefix("table ").unwrap_or(text);
        let mut parts = Vec::new();
        loop {
            let (literal, after) =
                rest.split_once("{{").map_or((rest, None), |(literal, after)| (literal, Some(after)));
            parts.push(Part::Text(literal.replace("\\t", "\t").replace("\\n", "\n")));
            let Some(after) = after else { return Ok(Self { parts, is_table }) };
            let (action, after) = after.split_once("}}").ok_or_else(|| anyhow!("a {{{{ is not closed; {USAGE}"))?;
            parts.push(Part::Action(action.parse()?));
            rest = after;
        }
    }
}

impl FromStr for Action {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (words, key) = match text.find('"') {
            Some(quote) => (&text[..quote], Some(serde_json::from_str(&text[quote..]).map_err(|_| anyhow!(USAGE))?)),
            None => (text, None),
        };
        let (path, as_json) = match (&words.split_whitespace().collect::<Vec<_>>()[..], &key) {
            ([".Label"], Some(_)) => (".Labels", false),
            (["index", path], Some(_)) | ([path], None) => (*path, false),
            (["json", path], None) => (*path, true),
            _ => bail!(USAGE),
        };
        if !path.starts_with('.') {
            bail!(USAGE);
        }
        Ok(Self { fields: path.split('.').filter(|field| !field.is_empty()).map(Into::into).collect(), key, as_json })
    }
}

fn simplified(name: &str) -> String {
    name.replace('_', "").to_lowercase()
}

fn field<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    let found = || object.as_object()?.iter().find(|(key, _)| simplified(key) == simplified(name));
    object.get(name).or_else(|| Some(found()?.1))
}

impl Action {
    /// `aliases` has Docker's names for the same things, and counts where the object itself has no such path.
    fn value(&self, object: &Value, aliases: &Value) -> Result<Value> {
        let follow = |start| self.fields.iter().try_fold(start, |value, name| field(value, name));
        let Some(value) = follow(object).or_else(|| follow(aliases)) else {
            let known: Vec<_> = object.as_object().into_iter().flatten().map(|(key, _)| format!(".{key}")).collect();
            bail!("there is no field .{}; the fields are {}", self.fields.join("."), known.join(" "));
        };
        Ok(self.key.as_ref().map_or(value, |key| &value[key]).clone())
    }
}

impl Template {
    pub fn render(&self, object: &Value, aliases: &Value) -> Result<String> {
        let mut line = String::new();
        for part in &self.parts {
            line += &match part {
                Part::Text(text) => text.clone(),
                Part::Action(action) => match action.value(object, aliases)? {
                    Value::Null if !action.as_json => String::new(),
                    Value::String(text) if !action.as_json => plain(&text),
                    other => crate::output::json_text(&other, false)?,
                },
            };
        }
        Ok(line)
    }

    pub fn header(&self) -> String {
        let title = |part: &Part| match part {
            Part::Text(text) => text.clone(),
            Part::Action(Action { key, fields, .. }) => {
                key.as_ref().or(fields.last()).map_or(String::new(), |name| name.to_uppercase())
            }
        };
        self.parts.iter().map(title).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(template: &str) -> Result<String> {
        let object = json!({ "state": "running", "keeper_pid": 7, "reason": null, "labels": { "a.b": "x\u{1b}" } });
        template.parse::<Template>()?.render(&object, &json!({ "State": { "Running": true } }))
    }

    #[test]
    fn fields_are_found_by_any_spelling() {
        assert_eq!(render(r"{{.State}}\t{{ .KeeperPid }} {{.keeper_pid}} [{{.Reason}}]").unwrap(), "running\t7 7 []");
        assert_eq!(render("{{.State.Running}} {{json .State}}").unwrap(), r#"true "running""#);
        assert_eq!(render(r#"{{.Label "a.b"}}|{{index .Labels "none"}}|"#).unwrap(), r"x\u{1b}||");
    }

    #[test]
    fn what_is_not_understood_is_refused() {
        for template in ["{{.Nothing}}", "{{.State", "{{range .Labels}}{{end}}", "{{State}}", "{{.State | lower}}"] {
            assert!(render(template).is_err(), "{template}");
        }
    }
}

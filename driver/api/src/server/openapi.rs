//! Completes the OpenAPI document with what all routes have in common.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::extract::SANDBOX_ID;
use super::idempotency::KEY;

pub struct Operation {
    pub id: String,
    /// The parameters of its query.
    pub parameters: Vec<String>,
}

/// By path, and then by method in capitals.
pub type Operations = HashMap<String, HashMap<String, Operation>>;

fn operations_mut(document: &mut Value) -> impl Iterator<Item = (&String, &String, &mut Value)> {
    let paths = document["paths"].as_object_mut().into_iter().flatten();
    paths
        .flat_map(|(path, item)| item.as_object_mut().into_iter().flatten().map(move |(method, it)| (path, method, it)))
}

pub fn operations(mut document: Value) -> Operations {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let mut operations = Operations::new();
    for (path, method, operation) in operations_mut(&mut document) {
        let parameters = operation["parameters"].as_array().into_iter().flatten().filter(|it| it["in"] == "query");
        let parameters = parameters.map(|parameter| text(&parameter["name"])).collect();
        let described = Operation { id: text(&operation["operationId"]), parameters };
        operations.entry(path.clone()).or_default().insert(method.to_uppercase(), described);
    }
    operations
}

fn path_parameter(name: &str) -> Value {
    let schema = match name {
        "port" => json!({ "type": "integer", "minimum": 1, "maximum": 65535 }),
        "process" => json!({ "type": "string", "pattern": "^[A-Za-z0-9_.-]{1,64}$" }),
        _ => json!({ "type": "string", "pattern": "^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$" }),
    };
    json!({ "name": name, "in": "path", "required": true, "schema": schema })
}

fn header(name: &str, description: &str) -> Value {
    json!({ "name": name, "in": "header", "description": description, "schema": { "type": "string" } })
}

/// `keyed` are the operations that take an idempotency key.
pub fn complete(mut document: Value, keyed: &Operations) -> Value {
    for (path, method, operation) in operations_mut(&mut document) {
        let mut parameters = operation["parameters"].as_array().cloned().unwrap_or_default();
        parameters
            .extend(path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}')).map(path_parameter));
        if path.contains("{sandbox}") {
            parameters.push(header(SANDBOX_ID, "The id that the sandbox must have"));
        }
        if keyed.get(path).is_some_and(|methods| methods.contains_key(&method.to_uppercase())) {
            parameters.push(header(KEY, "The same request with the same key is carried out once"));
        }
        operation["parameters"] = parameters.into();
        let error = json!({ "application/json": { "schema": { "$ref": "#/components/schemas/Error" } } });
        operation["responses"]["4XX"] = json!({ "description": "The request was not met", "content": error });
        operation["responses"]["5XX"] = json!({ "description": "The host has failed", "content": error });
    }
    document["components"]["securitySchemes"] = json!({ "key": { "type": "http", "scheme": "bearer" } });
    // The Unix socket needs none.
    document["security"] = json!([{ "key": [] }, {}]);
    document
}

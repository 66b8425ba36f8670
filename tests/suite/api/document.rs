//! Holds the server to its OpenAPI document and to the examples of its manual.

use std::collections::BTreeSet;

use super::*;

struct Document(Value);

impl Document {
    fn resolve<'a>(&'a self, node: &'a Value) -> &'a Value {
        match node["$ref"].as_str() {
            Some(pointer) => self.0.pointer(&pointer[1..]).unwrap(),
            None => node,
        }
    }

    /// Stricter than JSON Schema: a field that is not described is a mistake.
    fn check(&self, schema: &Value, value: &Value) -> Result<(), String> {
        let schema = self.resolve(schema);
        let wrong = || format!("{value} is no {schema}");
        if let Some(choices) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
            let fits = choices.iter().any(|it| self.check(it, value).is_ok());
            return fits.then_some(()).ok_or_else(wrong);
        }
        let allows = |key: &str, wanted: &Value| match &schema[key] {
            Value::Array(choices) => choices.contains(wanted),
            one => one.is_null() || one == wanted,
        };
        let types: &[&str] = match value {
            Value::Null => &["null"],
            Value::Bool(_) => &["boolean"],
            Value::Number(number) if number.is_f64() => &["number"],
            Value::Number(_) => &["integer", "number"],
            Value::String(_) => &["string"],
            Value::Array(_) => &["array"],
            Value::Object(_) => &["object"],
        };
        if !types.iter().any(|name| allows("type", &json!(name))) || !allows("enum", value) {
            return Err(wrong());
        }
        for item in value.as_array().into_iter().flatten() {
            self.check(&schema["items"], item)?;
        }
        let Some(fields) = value.as_object() else {
            return Ok(());
        };
        let mut required = schema["required"].as_array().into_iter().flatten();
        if !required.all(|name| fields.contains_key(name.as_str().unwrap())) {
            return Err(wrong());
        }
        fields.iter().try_for_each(|(name, field)| {
            let described = [&schema["properties"][name], &schema["additionalProperties"]];
            let described = described.into_iter().find(|it| it.is_object());
            self.check(described.ok_or(format!("{name} is not described"))?, field)
        })
    }
}

#[test]
fn answers_are_as_the_document_says() {
    let rig = Rig::new();
    let mut server = rig.serve(&[]);
    let document = Document(server.get("/v1/openapi.json").is(200));
    let rich = json!({
        "command": ["sleep", "600"], "env": {"A": "b"}, "stdin": {"text": "hi"}, "labels": {"a": "b"},
        "mounts": [{"source": "/bin", "target": "/mnt"}], "tmpfs": [{"target": "/cache"}],
        "limits": {"cpus": 0.5, "time": "10m"}, "ulimits": {"core": {"soft": 0, "hard": 0}},
        "log_rotate": {"size": "1m"}, "stop_signal": 2, "start_by": "2999-01-01T00:00:00Z",
    });
    let dd = ["dd", "if=/dev/zero", "of=/dev/null", "bs=20M", "count=1"];
    let oom = json!({"command": dd, "limits": {"memory": "15m"}});
    let run = json!({"command": ["cat", "a"], "files": [{"path": "a", "base64": "/w=="}], "collect": [{"path": "a", "as": "inline"}]});
    let one = "/v1/containers/{id}";
    for (method, path, rest, body, code) in [
        ("post", "/v1/containers", "?wait=finished", oom, 201),
        (
            "post",
            "/v1/containers",
            "?wait=finished",
            json!({"command": ["missing"]}),
            201,
        ),
        ("put", one, "?wait=running", rich.clone(), 201),
        ("put", one, "", rich, 200),
        ("put", one, "", sleeper(), 409),
        ("get", one, "", NONE, 200),
        ("patch", one, "", json!({"limits": {"pids": 9}}), 200),
        ("get", "/v1/containers/{id}/stats", "", NONE, 200),
        ("post", "/v1/containers/{id}/pause", "", NONE, 200),
        ("post", "/v1/containers/{id}/resume", "", NONE, 200),
        (
            "post",
            "/v1/containers/{id}/kill",
            "",
            json!({"signal": "CONT"}),
            200,
        ),
        (
            "post",
            "/v1/containers/{id}/stop",
            "",
            json!({"grace": 0}),
            200,
        ),
        ("get", "/v1/containers/{id}/wait", "", NONE, 200),
        ("get", "/v1/containers", "?limit=2", NONE, 200),
        ("delete", one, "", NONE, 204),
        ("get", "/v1/events", "?since=oldest&follow=false", NONE, 200),
        ("post", "/v1/run", "", run.clone(), 200),
        (
            "post",
            "/v1/run",
            "",
            json!({"containers": {"a": run, "b": sh("cat")}, "pipes": [{"from": "a", "to": "b"}]}),
            200,
        ),
        (
            "put",
            one,
            "?wait=running",
            json!({"command": ["sleep", "600"], "restart": "always", "health": {"command": ["true"]}}),
            201,
        ),
        (
            "post",
            "/v1/containers/{id}/restart",
            "?wait=running",
            json!({"grace": 0}),
            200,
        ),
        (
            "post",
            "/v1/containers/{id}/exec",
            "",
            json!({"command": ["cat"], "stdin": {"base64": "/w=="}}),
            200,
        ),
        (
            "put",
            "/v1/volumes/{name}",
            "",
            json!({"labels": {"a": "b"}}),
            201,
        ),
        ("get", "/v1/volumes", "", NONE, 200),
        ("delete", "/v1/volumes/{name}", "", NONE, 204),
        ("get", "/v1/info", "", NONE, 200),
        ("get", "/healthz", "", NONE, 200),
        ("post", "/v1/shutdown", "", NONE, 200),
    ] {
        let operation = &document.0["paths"][path][method];
        if !body.is_null() {
            let schema = &operation["requestBody"]["content"]["application/json"]["schema"];
            document.check(schema, &body).unwrap();
        }
        let reply = server.call(
            &method.to_uppercase(),
            &(path.replace("{id}", "job").replace("{name}", "data") + rest),
            body,
        );
        assert_eq!(reply.code, code, "{method} {path}: {}", reply.body);
        let key = if code < 400 {
            &code.to_string()
        } else {
            "default"
        };
        let response = document.resolve(&operation["responses"][key]);
        assert!(response.is_object(), "{method} {path} {code}");
        for line in reply.body.lines() {
            let schema = &response["content"][reply.header("content-type").unwrap()]["schema"];
            let checked = document.check(schema, &serde_json::from_str(line).unwrap());
            assert_eq!(
                (schema.is_object(), checked),
                (true, Ok(())),
                "{method} {path}"
            );
        }
    }
    server.wait_for_end().ok();
}

#[test]
fn query_parameters_are_those_of_the_document() {
    let rig = Rig::new();
    let server = rig.serve(&[]);
    let document = Document(server.get("/v1/openapi.json").is(200));
    for (path, item) in document.0["paths"].as_object().unwrap() {
        for (method, operation) in item.as_object().unwrap() {
            let parameters = operation.get("parameters").and_then(Value::as_array);
            let parameters = parameters
                .into_iter()
                .flatten()
                .map(|it| document.resolve(it));
            let in_query = parameters.filter(|parameter| parameter["in"] == "query");
            let documented: BTreeSet<_> = in_query.flat_map(|it| it["name"].as_str()).collect();
            if documented.is_empty() {
                continue;
            }
            let path = path.replace("{id}", "job") + "?what=1";
            let error = server.call(&method.to_uppercase(), &path, NONE).is(400);
            let (_, expected) = error["error"]["message"]
                .as_str()
                .unwrap()
                .split_once("expected")
                .unwrap();
            let taken: BTreeSet<_> = expected.split('`').skip(1).step_by(2).collect();
            assert_eq!(taken, documented, "{method} {path}");
        }
    }
}

/// All blocks of one language on a page of the manual.
fn examples(page: &str, language: &str) -> String {
    let path = format!("{}/docs/{page}", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(path).unwrap();
    let blocks = text.split("```").skip(1).step_by(2);
    let blocks = blocks.filter_map(|block| block.strip_prefix(language));
    blocks.collect()
}

#[test]
fn the_examples_of_the_manual_work() {
    let rig = Rig::new();
    let settings = examples("operations.md", "toml").replace("jobs", "daemon");
    let _server = rig.serve(&["--config", &rig.write("server.toml", settings)]);
    let run = |page| rig.shell(&format!("set -e; {}", examples(page, "sh"))).ok();
    assert!(run("operations.md").contains("running"));
    let output = run("api.md");
    for part in [
        "\"exit_code\":3",
        "\nhi\n",
        "{\"containers\":[{",
        "\"line\":2",
    ] {
        assert!(output.contains(part), "no {part} in {output}");
    }
    assert!(!output.contains("{\"error\""), "{output}");
}

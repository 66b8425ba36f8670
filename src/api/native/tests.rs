//! Holds `docs/openapi.json` to the routes and the types. The integration tests hold real answers
//! and query parameters to it.

use std::collections::BTreeSet;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::{service::events::Kind, spec};

fn document() -> Value {
    serde_json::from_str(OPENAPI).unwrap()
}

fn schema(name: &str) -> Value {
    document()["components"]["schemas"][name].take()
}

#[test]
fn the_document_has_exactly_the_routes() {
    let mut documented = BTreeSet::new();
    for (path, item) in document()["paths"].as_object().unwrap() {
        let methods = item.as_object().unwrap().keys();
        let methods = methods.filter(|key| *key != "parameters");
        documented.extend(methods.map(|method| format!("{} {path}", method.to_uppercase())));
    }
    let routes = routes().into_iter();
    let served: BTreeSet<_> = routes
        .map(|it| format!("{} {}", it.method, it.path))
        .collect();
    assert_eq!(documented, served);
}

#[track_caller]
fn assert_names<T: DeserializeOwned>(name: &str) {
    assert_names_within::<T>(name, |wrong| wrong);
}

/// Serde lists what it expects when it is given something else.
#[track_caller]
fn assert_names_within<T: DeserializeOwned>(name: &str, wrap: fn(Value) -> Value) {
    let schema = schema(name);
    let (wrong, documented): (_, Vec<_>) = match schema["enum"].as_array() {
        Some(variants) => (
            json!("?"),
            variants.iter().flat_map(Value::as_str).collect(),
        ),
        None => {
            let fields = schema["properties"].as_object().unwrap().keys();
            (json!({"?": 0}), fields.map(String::as_str).collect())
        }
    };
    let error = serde_json::from_value::<T>(wrap(wrong))
        .err()
        .unwrap()
        .to_string();
    let expected: BTreeSet<_> = error.split('`').skip(3).step_by(2).collect();
    assert_eq!(BTreeSet::from_iter(documented), expected, "{name}");
}

#[test]
fn the_document_has_exactly_the_fields_and_variants_of_the_types() {
    assert_names::<spec::Spec>("Spec");
    assert_names::<spec::Limits>("Limits");
    assert_names::<spec::Mount>("Mount");
    assert_names::<spec::Tmpfs>("Tmpfs");
    assert_names::<spec::Endpoint>("Endpoint");
    assert_names::<spec::Dns>("Dns");
    assert_names::<spec::Device>("Device");
    assert_names::<spec::Fetch>("Fetch");
    assert_names::<spec::Collect>("Collect");
    assert_names::<spec::File>("File");
    assert_names::<spec::Run>("Group");
    assert_names::<spec::Pipe>("Pipe");
    assert_names::<snapshots::Commit>("Commit");
    assert_names_within::<spec::Ulimits>("Ulimit", |wrong| json!({"stack": wrong}));
    assert_names::<spec::LogRotate>("LogRotate");
    assert_names::<spec::Userns>("Userns");
    assert_names::<spec::blueprint::IdMap>("IdMap");
    assert_names::<spec::Update>("Update");
    assert_names::<spec::HealthCheck>("HealthCheck");
    assert_names::<volumes::NewVolume>("NewVolume");
    assert_names::<spec::ExecSpec>("ExecSpec");
    assert_names::<spec::State>("State");
    assert_names::<spec::Outcome>("Outcome");
    assert_names::<spec::Stage>("Stage");
    assert_names::<spec::Limit>("Limit");
    assert_names::<containers::Stop>("Stop");
    assert_names::<containers::Kill>("Kill");
    assert_names::<host::Shutdown>("Shutdown");
    assert_names::<Kind>("EventType");
}

#[test]
fn the_document_has_exactly_the_error_codes() {
    let codes = schema("ErrorCode")["enum"].take();
    let codes: Vec<Code> = serde_json::from_value(codes).unwrap();
    let numbers = codes.into_iter().map(|code| code as usize);
    assert!(numbers.eq(0..=Code::Internal as usize));
}

#[test]
fn every_reference_in_the_document_leads_somewhere() {
    let document = document();
    for rest in OPENAPI.split("\"#").skip(1) {
        let pointer = rest.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer}");
    }
}

//! Published ports in their form for portmap.

use serde_json::{Value, json};

use crate::spec::Publish;

pub const CAPABILITY: &str = "portMappings";

pub fn mapping(publish: &Publish) -> Value {
    let mut mapping = json!({
        "hostPort": publish.host_port,
        "containerPort": publish.container_port,
        "protocol": publish.protocol,
    });
    if let Some(address) = publish.host_ip {
        mapping["hostIP"] = address.to_string().into();
    }
    mapping
}

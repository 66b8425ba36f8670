//! Feeds arbitrary bytes to all that reads a plugin's answer or a network's file.

use std::path::Path;

use super::{
    attachment::{Attachment, Version},
    config, invoke,
};
use crate::{spawn::Output, spec::Exit};

/// Panics if the bytes could reach a message or `/etc/hosts` as more than text.
pub fn fuzz(bytes: &[u8]) {
    let is_one_line = |text: &str| !text.contains(char::is_control);
    let output = Output {
        exit: Exit::Code(1),
        stdout: bytes.into(),
        stderr: bytes.into(),
    };
    assert!(is_one_line(&invoke::refusal(&output).message));
    let result = match invoke::result(bytes) {
        Ok(result) => result,
        Err(fault) => return assert!(is_one_line(&fault.message)),
    };
    let _ = config::parse(result.clone(), Path::new("/dev/null"));
    let attachment = Attachment {
        network: String::new(),
        version: Version::V1_1,
        container: String::new(),
        search: Vec::new(),
        plugins: Vec::new(),
        publish: Vec::new(),
        built_in: false,
        collects_garbage: false,
        reached: None,
        refusal: None,
        result: Some(result),
    };
    assert!(
        attachment
            .addresses()
            .iter()
            .all(|address| is_one_line(address))
    );
    attachment.dns();
}

#[test]
fn no_change_to_an_answer_breaks_its_reader() {
    let answer = br#"{"cniVersion": "1.0.0", "plugins": [{"type": "a"}], "code": 7, "msg": "a\nb",
        "interfaces": [{"name": "eth0", "sandbox": "x"}], "dns": {"nameservers": ["::1"]},
        "ips": [{"address": "10.0.0.2/8", "interface": 0}, {"address": "10.0.0.3\n/8"}, 1]}"#;
    let mut random = fastrand::Rng::with_seed(4);
    for changes in (0..3000).map(|round| round % 3) {
        let mut bytes = answer.to_vec();
        for _ in 0..changes {
            bytes[random.usize(..answer.len())] = random.u8(..128);
        }
        fuzz(&bytes);
    }
}

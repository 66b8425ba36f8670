//! `sortie-oci` under a kubelet, containerd and systemd, with the settings that the manual gives.

use crate::{harness::*, images::mock, oci::OCI, systemd::Systemd};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
const KUBELET: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/kubernetes/bin/kubelet");
/// Beside those of the manual. The one image also holds each pod's namespaces.
const LOCAL_SETTINGS: &str = r#"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/box:1"
restrict_oom_score_adj = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "/run/cni.d"
"#;

fn documented_settings() -> &'static str {
    let manual = include_str!("../../docs/oci.md");
    let (_, section) = manual.split_once("### containerd and Kubernetes").unwrap();
    let (_, block) = section.split_once("```toml\n").unwrap();
    block.split_once("```").unwrap().0
}

/// In the format of `docker save`.
fn write_image(rig: &Rig) {
    rig.rootfs();
    rig.shell("tar -C rootfs -cf layer.tar .").ok();
    let layer = std::fs::read(rig.path("layer.tar")).unwrap();
    let architecture = rig.shell("dpkg --print-architecture").ok();
    let config = json!({
        "os": "linux",
        "architecture": architecture.trim(),
        "config": {"Cmd": ["sleep", "3600"]},
        "rootfs": {"type": "layers", "diff_ids": [mock::digest(&layer)]},
    });
    let manifest = json!([
        {"Config": "config.json", "RepoTags": ["localhost/box:1"], "Layers": ["layer.tar"]}
    ]);
    let archive = mock::tar(&[
        ("layer.tar", &layer),
        ("config.json", config.to_string().as_bytes()),
        ("manifest.json", manifest.to_string().as_bytes()),
    ]);
    rig.write("box.tar", archive);
}

/// `None` while the kubelet does not answer.
fn pods(rig: &Rig) -> Option<Vec<Value>> {
    // The kubelet is slow enough under emulation without being asked all the time.
    let listed = rig.shell("sleep 2; curl -s --noproxy '*' 127.0.0.1:10255/pods");
    let list: Value = serde_json::from_str(&listed.stdout).ok()?;
    Some(list["items"].as_array().cloned().unwrap_or_default())
}

fn main_container(rig: &Rig, pod: &str) -> Option<Value> {
    let name = format!("{pod}-node");
    let mut pods = pods(rig)?.into_iter();
    let pod = pods.find(|pod| pod["metadata"]["name"] == name)?;
    Some(pod["status"]["containerStatuses"][0].clone())
}

/// Shows the daemons' logs if the test fails.
struct Logs<'a>(&'a Rig);

impl Drop for Logs<'_> {
    fn drop(&mut self) {
        eprintln!("{}", self.0.shell("tail -n 40 *.log").stdout);
    }
}

#[test]
#[ignore = "takes minutes; scripts/test --kubernetes runs it"]
fn a_kubelet_runs_probes_limits_and_ends_its_pods_in_guest() {
    needs!("/lib/systemd/systemd", "containerd", KUBELET);
    let rig = Rig::new();
    write_image(&rig);
    let settings = [documented_settings(), LOCAL_SETTINGS].concat();
    rig.write("containerd.toml", settings);
    let network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [
        {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}
    ]});
    rig.write("pods.conflist", network.to_string());
    let systemd = Systemd::boot(&rig);
    let _logs = Logs(&rig);
    let run = |script: &str| systemd.session(&format!("set -e; {script}")).ok();
    let files = format!("{REPOSITORY}/tests/kubernetes");
    run(&format!(
        "mount --make-rshared /; mount -t tmpfs state /var/lib; mount -t tmpfs logs /var/log
        mkdir /run/pods /run/out; install -D -t /run/cni.d pods.conflist
        ln -sf {OCI} /usr/local/bin/sortie-oci
        daemon() {{
          systemd-run -q -u $1 -p DefaultDependencies=no -p Delegate=yes -p StandardOutput=file:$PWD/$1.log ${{@:2}}
        }}
        daemon pods-containerd containerd -c $PWD/containerd.toml
        until [ -S /run/containerd/containerd.sock ]; do sleep 0.5; done
        ctr -n k8s.io images import box.tar
        daemon pods-kubelet {KUBELET} --config {files}/kubelet.yaml --hostname-override node"
    ));
    wait_for("the kubelet", || pods(&rig));

    run(&format!("cp {files}/service.yaml /run/pods"));
    wait_until("the probe to pass", || {
        main_container(&rig, "service").is_some_and(|main| main["ready"] == true)
    });
    assert_eq!(
        run("cat /run/out/seen"),
        "prepared\n67108864\n50000 100000\n"
    );
    let list = "sortie-oci --root /run/containerd/sortie/k8s.io list -q";
    assert_eq!(run(list).lines().count(), 2);

    run(&format!("cp {files}/hog.yaml /run/pods"));
    let ending = wait_for("the kill for memory", || {
        main_container(&rig, "hog")?["state"]
            .get("terminated")
            .cloned()
    });
    assert_has(&ending, json!({"reason": "OOMKilled", "exitCode": 137}));

    run("rm /run/pods/*");
    wait_until("the pods to go", || {
        pods(&rig).is_some_and(|pods| pods.is_empty()) && run(list).is_empty()
    });
    assert_eq!(run("cat /run/out/end"), "graceful\n");
    assert_eq!(run("find /sys/fs/cgroup -name 'cri-containerd-*'"), "");
}

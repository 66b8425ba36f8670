//! Images that umoci builds and skopeo converts, and Debian's `docker-registry`.

use std::net::TcpStream;

use super::*;

/// Three layers in the layout `oci`, tagged `app`: the second deletes, and the third is unpadded.
const BUILD: &str = "set -e
    umoci init --layout oci && umoci new --image oci:app
    umoci unpack --image oci:app bundle && cd bundle/rootfs
    mkdir -p bin etc data/sub gone home/me && cp /bin/busybox bin && chown 1000:1001 home/me
    for applet in sh cat find id sort stat touch; do ln -s busybox bin/$applet; done
    echo me:x:1000:1001::/home/me:/bin/sh >etc/passwd
    touch data/old data/sub/old gone/file && echo kept >data/kept && ln data/kept data/link
    cd ../.. && umoci repack --refresh-bundle --image oci:app bundle
    (cd bundle/rootfs && rm -r gone data/old && echo new >data/new)
    umoci repack --image oci:app bundle
    mkdir sub && echo last >sub/last && umoci insert --opaque --image oci:app sub /data/sub
    umoci config --image oci:app --config.entrypoint sh --config.entrypoint -c \
        --config.cmd 'echo $(find /data /gone -type f 2>&- | sort) $(stat -c %h:%u /data/link) $(stat -c %u .)
            echo $GREETING $PWD $(id -u):$(id -g)' \
        --config.env GREETING=hello --config.user me --config.workingdir /home/me";

#[track_caller]
fn assert_runs(rig: &Rig, name: &str) {
    assert_eq!(
        rig.run(&["--pull=never", "--image", name]).ok(),
        "/data/kept /data/link /data/new /data/sub/last 2:0 1000\nhello /home/me 1000:1001\n"
    );
    image(rig, &["rm", name]).finish().ok();
    assert_store_is_empty(rig);
}

/// `more` is added to the configuration, and continues its `http` section.
pub fn serve(rig: &Rig, address: &str, more: &str) -> Process {
    let storage = format!(
        "{{filesystem: {{rootdirectory: {}}}}}",
        rig.path("registry")
    );
    let config = format!("version: 0.1\nstorage: {storage}\nhttp:\n  addr: {address}\n{more}");
    let config = rig.write(&format!("{address}.yml"), config);
    let registry = rig
        .command("docker-registry")
        .args(["serve", &config])
        .start();
    wait_until("the registry", || TcpStream::connect(address).is_ok());
    registry
}

#[test]
fn layers_with_deletions_run_from_a_real_registry_in_each_format() {
    needs!("umoci", "skopeo", "docker-registry");
    let rig = rig();
    rig.shell(BUILD).ok();
    let _registry = serve(&rig, "127.0.0.1:5000", "");
    for (tag, flags) in [
        ("gzip", ""),
        ("docker", "--format v2s2"),
        ("zstd", "--dest-compress-format zstd"),
    ] {
        let name = format!("127.0.0.1:5000/{tag}/app");
        let copy =
            format!("skopeo copy --dest-tls-verify=false {flags} oci:oci:app docker://{name}");
        rig.shell(&format!("mount -t tmpfs tmpfs /var/lib && {copy}"))
            .ok();
        image(&rig, &["pull", &name]).finish().ok();
        assert_runs(&rig, &name);
    }
    let missing = image(&rig, &["pull", "127.0.0.1:5000/gzip/app:none"]).finish();
    missing.fails(125, "404 Not Found: manifest unknown");
}

#[test]
fn a_registry_needs_a_trusted_certificate_and_its_login_or_leave_for_plain_http() {
    needs!("umoci", "skopeo", "docker-registry", "openssl", "perl");
    let rig = rig();
    rig.shell(BUILD).ok();
    let prepare = r#"set -e; ip address add 192.0.2.1/32 dev lo; mount -t tmpfs tmpfs /var/lib
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert \
            -subj /CN=test -addext subjectAltName=IP:192.0.2.1,IP:127.0.0.1 \
            -addext basicConstraints=critical,CA:FALSE
        perl -e 'print "u:", crypt("p", q($2a$04$) . "." x 22)' >passwords"#;
    rig.shell(prepare).ok();
    let secure =
        "  tls: {certificate: cert, key: key}\nauth: {htpasswd: {realm: r, path: passwords}}";
    let _registries = [
        serve(&rig, "0.0.0.0:443", secure),
        serve(&rig, "192.0.2.1:5000", ""),
    ];
    let plain = "192.0.2.1:5000/app";
    let push =
        format!("NO_PROXY=* skopeo copy --dest-tls-verify=false oci:oci:app docker://{plain}");
    rig.shell(&push).ok();

    let pull = |args: &[&str]| image(&rig, &["pull"]).args(args).finish();
    pull(&[plain]).fails(125, "--insecure-registry 192.0.2.1:5000");
    pull(&[plain, "--insecure-registry", "192.0.2.1:5000"]).ok();
    for host in ["192.0.2.1", "127.0.0.1:443"] {
        let name = format!("{host}/app");
        let trusting = || {
            image(&rig, &["pull", &name])
                .env("SSL_CERT_FILE", "cert")
                .finish()
        };
        let log_in = |password| {
            let login = json!({"username": "u", "password": password});
            rig.write("config.json", json!({"auths": {host: login}}).to_string());
        };
        pull(&[&name]).fails(125, "SSL_CERT_FILE");
        log_in("wrong");
        trusting().fails(125, "401 Unauthorized");
        log_in("p");
        trusting().ok();
    }
}

#[test]
fn layouts_and_docker_archives_are_imported_and_run() {
    needs!("umoci", "skopeo");
    let rig = rig();
    rig.shell(BUILD).ok();
    let convert = "set -e; mount -t tmpfs tmpfs /var/lib
        skopeo copy oci:oci:app oci-archive:oci.tar
        skopeo copy oci:oci:app docker-archive:docker.tar:other:1 && gzip -1k docker.tar
        umoci new --image oci:second";
    rig.shell(convert).ok();
    let import = |args: &[&str]| image(&rig, &["import"]).args(args).finish();
    import(&["oci", "job"]).fails(125, "[app, second] (choose one with --select)");
    import(&["oci", "job:app"]).ok();
    assert_runs(&rig, "job:app");
    for source in [
        &["oci", "--select=app"][..],
        &["oci.tar"],
        &["docker.tar"],
        &["docker.tar.gz"],
    ] {
        import(&[source, &["job"]].concat()).ok();
        assert_runs(&rig, "job");
    }
}

#[test]
fn deletions_hold_in_a_user_namespace_and_without_root() {
    needs!("umoci");
    let rig = rig();
    rig.shell(BUILD).ok();
    let script = "set -e; export SORTIE_PULL=never; look='echo $(find /data -type f | sort)'
        tar -C oci -cf oci.tar . && cp $(which sortie) . && chmod 777 memory
        sortie image import oci.tar app >/dev/null
        sortie run --userns 0:100000:65536 --image app \"$look\"
        export SORTIE_DIR=memory/user; unset SORTIE_CGROUP_PARENT
        as_user='setpriv --reuid 1000 --regid 1000 --clear-groups ./sortie'
        $as_user image import oci.tar app >/dev/null
        $as_user run --image app \"$look\"";
    let seen = "/data/kept /data/link /data/new /data/sub/last\n";
    assert_eq!(rig.shell(script).ok(), seen.repeat(2));
}

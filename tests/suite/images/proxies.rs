//! Pulls and fetches through Squid, and through SOCKS.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

use super::{mock::*, *};

const SQUID: &str = "http://me:se%2Fcret@127.0.0.1:3128";

/// It wants a login, tunnels only to port 443 as Debian's does, and alone knows `behind.test`.
fn squid(rig: &Rig) -> Process {
    let hosts = rig.write("hosts", "127.0.0.1 behind.test\n");
    let config = format!(
        "http_port 127.0.0.1:3128
        hosts_file {hosts}
        acl login req_header Proxy-Authorization ^Basic.bWU6c2UvY3JldA==$
        acl tls port 443
        http_access deny CONNECT !tls
        http_access allow login
        http_access deny all
        cache deny all
        access_log none
        cache_log /dev/null
        pid_filename none
        pinger_enable off
        dns_nameservers 127.0.0.1
        visible_hostname squid\n"
    );
    let start = r#"mount -t tmpfs tmpfs /dev/shm && exec "$0" -N -f "$1""#;
    let (program, config) = (which("squid").unwrap(), rig.write("squid.conf", config));
    let mut command = rig.command("unshare");
    let squid = command
        .args(["-m", "sh", "-c", start, &program, &config])
        .start();
    wait_until("Squid", || TcpStream::connect("127.0.0.1:3128").is_ok());
    squid
}

/// Sortie with these proxy variables and no others.
fn behind(rig: &Rig, variables: &[(&str, &str)], args: &[&str]) -> Output {
    let mut command = rig.sortie(args);
    for name in ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"] {
        command.env_remove(name).env_remove(name.to_lowercase());
    }
    command
        .env("DOCKER_CONFIG", &rig.root)
        .env("SSL_CERT_FILE", rig.path("cert"));
    let output = command.envs(variables.iter().copied()).finish();
    assert!(!output.stderr.contains("cret"), "{output:?}");
    output
}

fn fetch(rig: &Rig, variables: &[(&str, &str)], url: &str) -> Output {
    behind(
        rig,
        variables,
        &["run", "--fetch", &format!("{url},to=f"), "cat", "f"],
    )
}

#[test]
fn plain_http_is_forwarded_and_https_tunnelled_each_by_its_own_variable() {
    needs!("squid", "openssl");
    let rig = rig();
    let _squid = squid(&rig);
    let app = Image::of(&[tar(&[("a", b"1")])]).serve(|_, reply| reply);
    let registry = app.host.replace("127.0.0.1", "behind.test");
    let pull = [
        "image",
        "pull",
        &format!("{registry}/app"),
        "--insecure-registry",
        &registry,
    ];
    behind(
        &rig,
        &[("HTTP_PROXY", SQUID), ("HTTPS_PROXY", SQUID)],
        &pull,
    )
    .ok();
    assert!(
        app.requests("")
            .iter()
            .all(|it| it.header("via").contains("squid"))
    );
    assert_eq!(layers(&rig), 1);
    behind(&rig, &[("HTTP_PROXY", SQUID)], &pull).ok();

    let certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key \
        -out cert -subj /CN=test -addext subjectAltName=DNS:behind.test \
        -addext basicConstraints=critical,CA:FALSE";
    rig.shell(certify).ok();
    rig.write("page", "tunnelled");
    let serve = "s_server -quiet -WWW -accept 127.0.0.1:443 -cert cert -key key";
    let _server = rig.command("openssl").args(serve.split(' ')).start();
    wait_until("the server", || TcpStream::connect("127.0.0.1:443").is_ok());
    let (page, dead) = ("https://behind.test/page", "127.0.0.1:9");
    let variables = [
        ("https_proxy", SQUID),
        ("HTTP_PROXY", dead),
        ("ALL_PROXY", dead),
    ];
    assert_eq!(fetch(&rig, &variables, page).ok(), "tunnelled");
    let wrong = [("HTTPS_PROXY", "me:secret@127.0.0.1:3128")];
    fetch(&rig, &wrong, page).fails(125, "through HTTPS_PROXY");
}

#[test]
fn no_proxy_is_asked_again_at_each_redirect() {
    needs!("squid");
    let rig = rig();
    let _squid = squid(&rig);
    rig.shell("ip address add 192.0.2.1/32 dev lo").ok();
    let end = Server::on("192.0.2.1:81", |request| match request.header("via") {
        "" => Reply::ok("direct"),
        _ => Reply::ok("proxied"),
    });
    let location = format!("location: http://{}/end", end.host);
    let start = Server::start(move |_| Reply::status(302).with(&location));
    for (exceptions, expected) in [
        ("", "proxied"),
        ("a.test, 192.0.2.0/24", "direct"),
        ("192.0.2.1:81", "direct"),
        ("192.0.2.1:82,192.0.3.0/24", "proxied"),
    ] {
        let variables = [("HTTP_PROXY", SQUID), ("NO_PROXY", exceptions)];
        let url = format!("http://{}/start", start.host);
        assert_eq!(fetch(&rig, &variables, &url).ok(), expected, "{exceptions}");
    }
    assert!(
        start
            .requests("")
            .iter()
            .all(|it| it.header("via").is_empty())
    );
}

#[test]
fn a_proxy_is_used_or_named_in_an_error_and_never_bypassed() {
    let rig = rig();
    rig.shell("ip address add 192.0.2.1/32 dev lo").ok();
    let origin = Server::on("192.0.2.1:80", |_| Reply::ok("direct"));
    for (proxy, reason) in [
        ("socks5://me:secret@127.0.0.1:9", "through ALL_PROXY"),
        ("gopher://me:secret@127.0.0.1:9", "ALL_PROXY names no proxy"),
    ] {
        fetch(&rig, &[("ALL_PROXY", proxy)], "http://192.0.2.1/").fails(125, reason);
    }
    assert!(origin.requests("").is_empty());

    let listener = TcpListener::bind("127.0.0.1:1080").unwrap();
    let socks = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let page = b"HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nsocks";
        let replies: [&[u8]; 3] = [&[5, 0], &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0], page];
        replies.map(|reply| {
            let mut heard = [0; 1024];
            let length = stream.read(&mut heard).unwrap();
            stream.write_all(reply).unwrap();
            heard[..length].to_vec()
        })
    });
    let variables = [("ALL_PROXY", "socks5://127.0.0.1")];
    assert_eq!(fetch(&rig, &variables, "http://behind.test/").ok(), "socks");
    assert_eq!(
        socks.join().unwrap()[1],
        b"\x05\x01\0\x03\x0bbehind.test\0\x50"
    );
}

//! Addresses and the choice of a proxy. Requests are in the integration tests.

use super::{url::*, *};

fn chosen(to: &str, settings: &[(&str, &str)]) -> Result<Option<String>> {
    let find = |name: &str| Some(settings.iter().find(|it| it.0 == name)?.1.to_owned());
    let proxy = proxy::choose(&Origin::of(&parse(to).unwrap()), find)?;
    Ok(proxy.map(|proxy| proxy.url.to_string()))
}

#[test]
fn each_scheme_has_its_own_proxy_and_all_proxy_stands_in() {
    let settings = [
        ("HTTPS_PROXY", ""),
        ("https_proxy", " secure:3128 "),
        ("ALL_PROXY", "SOCKS5://all"),
    ];
    let of = |to, settings| chosen(to, settings).unwrap().unwrap_or_default();
    assert_eq!(of("https://a", &settings), "http://secure:3128/");
    assert_eq!(of("http://a", &settings), "socks5h://all/");
    assert_eq!(of("http://a", &settings[..2]), "");
    for loopback in ["http://LOCALHOST", "http://127.0.0.9:5", "https://[::1]"] {
        assert_eq!(of(loopback, &settings), "");
    }
}

#[test]
fn a_proxy_that_cannot_be_used_is_an_error_without_its_password() {
    for bad in [
        "ftp://u:secret@p",
        "u:secret@p:x",
        "u:1/secret@p",
        "u:sec ret@p",
        "http://",
    ] {
        let error = chosen("http://a", &[("http_proxy", bad)]).unwrap_err();
        assert!(error.to_string().starts_with("http_proxy names no proxy"));
        assert!(!error.to_string().contains("sec"), "{bad}");
    }
}

#[test]
fn no_proxy_takes_domains_ports_addresses_and_networks() {
    for (entry, exempt, proxied) in [
        ("a.test", "a.test b.A.test:8", "ba.test a.test.b"),
        (" x , A.test ,", "a.test x", "y"),
        (".a.test", "b.a.test", "a.test"),
        ("*.a.test", "b.a.test", "a.test"),
        ("a.test:80", "a.test b.a.test:80", "a.test:81"),
        ("10.1.0.0/16", "10.1.255.1", "10.2.0.1 [fd00::1] ten"),
        ("10.1.0.1/33,0.1", "", "10.1.0.1"),
        ("10.0.0.1:81", "10.0.0.1:81", "10.0.0.1"),
        ("fd00::/8", "[fd12::1]", "[fe00::1] 10.0.0.1"),
        ("fd00::1", "[fd00:0::1]:9", "[fd00::2]"),
        ("[fd00::1]:81", "[fd00::1]:81", "[fd00::1]"),
        ("x,*", "a 10.0.0.1", ""),
        (":80,,", "", "a a."),
    ] {
        let settings = [("HTTP_PROXY", "p"), ("no_proxy", entry)];
        for (hosts, expected) in [(exempt, false), (proxied, true)] {
            for host in hosts.split_whitespace() {
                let proxy = chosen(&format!("http://{host}/"), &settings).unwrap();
                assert_eq!(proxy.is_some(), expected, "{host} under {entry:?}");
            }
        }
    }
}

#[test]
fn a_reference_is_resolved_against_its_base() {
    let base = parse("https://u:p@h:1/a/b/c?q").unwrap();
    for (reference, expected) in [
        ("", "https://u:p@h:1/a/b/c?q"),
        ("d e#f", "https://u:p@h:1/a/b/d%20e"),
        ("../../../d/.?x=../y:z", "https://u:p@h:1/d/?x=../y:z"),
        ("/v2/blobs/sha256:0", "https://u:p@h:1/v2/blobs/sha256:0"),
        ("?r", "https://u:p@h:1/a/b/c?r"),
        ("//other/x", "https://other/x"),
        ("HTTP://other", "http://other/"),
    ] {
        assert_eq!(join(&base, reference).unwrap().to_string(), expected);
    }
    assert!(join(&base, "file:///etc/passwd").is_err());
}

#[test]
fn no_password_is_shown_whatever_is_in_it() {
    assert_eq!(shown("http://u:p@h:1/x?key=k"), "http://h:1/x");
    assert_eq!(shown("http://h/@scope/x@1"), "http://h/@scope/x@1");
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let pieces =
            (0..random.usize(1..7)).filter_map(|_| random.choice(*b"ZZ9/?#@:% [").map(char::from));
        let url = format!("https://user:{}@host/file", String::from_iter(pieces));
        let error = parse(&url).err().map(|error| error.message);
        let said = shown(&url) + &error.unwrap_or_default();
        assert!(!said.contains(['Z', '9']), "{url}: {said}");
    }
}

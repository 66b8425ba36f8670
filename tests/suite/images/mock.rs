//! An HTTP server on the rig's loopback that misbehaves on request, and images for it to serve.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use sha2::{Digest, Sha256};

use crate::harness::*;

#[derive(Clone, Default)]
pub struct Request {
    pub method: String,
    pub path: String,
    headers: HashMap<String, String>,
    pub body: String,
    /// How many requests for this path came before.
    pub earlier: usize,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

#[derive(Clone, Default)]
pub struct Reply {
    pub status: u16,
    pub headers: String,
    pub body: Vec<u8>,
    /// Send only so much of the body.
    pub cut: Option<usize>,
    /// Keep the connection open until the client leaves. With status 0, say nothing at all.
    pub hang: bool,
}

impl Reply {
    pub fn status(status: u16) -> Self {
        Self {
            status,
            ..Self::default()
        }
    }

    pub fn ok(body: impl Into<Vec<u8>>) -> Self {
        Self {
            body: body.into(),
            ..Self::status(200)
        }
    }

    pub fn with(mut self, header: &str) -> Self {
        self.headers += &format!("{header}\r\n");
        self
    }

    pub fn stalling_after(self, bytes: usize) -> Self {
        Self {
            cut: Some(bytes),
            hang: true,
            ..self
        }
    }
}

pub struct Server {
    /// `ADDRESS:PORT`.
    pub host: String,
    requests: Arc<Mutex<Vec<Request>>>,
    handshakes: Arc<AtomicUsize>,
}

impl Server {
    pub fn start(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        Self::on("127.0.0.1:0", answer)
    }

    pub fn on(address: &str, answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let server = Self {
            host: listener.local_addr().unwrap().to_string(),
            requests: Arc::default(),
            handshakes: Arc::default(),
        };
        let shared = Arc::new((answer, server.requests.clone(), server.handshakes.clone()));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || match begins_tls(&stream) {
                    true => _ = shared.2.fetch_add(1, Relaxed),
                    false => _ = serve(stream, &shared.0, &shared.1),
                });
            }
        });
        server
    }

    /// How often it has hung up on a client that began with TLS.
    pub fn handshakes(&self) -> usize {
        self.handshakes.load(Relaxed)
    }

    /// Those whose path has `part` in it.
    pub fn requests(&self, part: &str) -> Vec<Request> {
        let all = self.requests.lock().unwrap().clone();
        all.into_iter()
            .filter(|it| it.path.contains(part))
            .collect()
    }
}

fn begins_tls(stream: &TcpStream) -> bool {
    const HANDSHAKE: u8 = 22;
    let mut first = [0];
    stream.peek(&mut first).is_ok() && first == [HANDSHAKE]
}

fn serve(
    mut stream: TcpStream,
    answer: &impl Fn(&Request) -> Reply,
    requests: &Mutex<Vec<Request>>,
) -> Option<()> {
    let mut input = BufReader::new(&stream);
    let mut lines = input.by_ref().lines().map_while(Result::ok);
    let first = lines.next()?;
    let mut words = first.split(' ');
    let headers = lines.map_while(|line| {
        let (name, value) = line.split_once(": ")?;
        Some((name.to_lowercase(), value.to_owned()))
    });
    let mut request = Request {
        method: words.next()?.into(),
        path: words.next()?.into(),
        headers: headers.collect(),
        ..Request::default()
    };
    let length = request.header("content-length").parse().unwrap_or(0);
    input.take(length).read_to_string(&mut request.body).ok()?;
    {
        let mut requests = requests.lock().unwrap();
        request.earlier = requests.iter().filter(|it| it.path == request.path).count();
        requests.push(request.clone());
    }
    let Reply {
        status,
        headers,
        body,
        cut,
        hang,
    } = answer(&request);
    if status != 0 {
        let length = format!("content-length: {}", body.len());
        let head = format!("HTTP/1.1 {status} \r\nconnection: close\r\n{headers}{length}\r\n\r\n");
        let body = &body[..cut.unwrap_or(body.len())];
        stream.write_all(&[head.as_bytes(), body].concat()).ok()?;
    }
    if hang {
        stream.read_to_end(&mut Vec::new()).ok()?;
    }
    Some(())
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// An archive of executable files.
pub fn tar(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        builder.append_data(&mut header, name, *content).unwrap();
    }
    builder.into_inner().unwrap()
}

/// A layer with nothing but `/busybox`.
pub fn busybox() -> Vec<u8> {
    tar(&[("busybox", &std::fs::read("/bin/busybox").unwrap())])
}

/// One image, which every tag of every repository names, behind an index.
#[derive(Clone, Default)]
pub struct Image {
    pub blobs: HashMap<String, Vec<u8>>,
    /// The digests of the layers' blobs, lowest first.
    pub layers: Vec<String>,
    pub index: String,
}

impl Image {
    pub fn of(layers: &[Vec<u8>]) -> Self {
        Self::edited(layers, |_| {})
    }

    /// The layers are served as they are, and `edit` changes the configuration.
    pub fn edited(layers: &[Vec<u8>], edit: impl FnOnce(&mut Value)) -> Self {
        let mut image = Self::default();
        let mut add = |bytes: &[u8]| {
            image.blobs.insert(digest(bytes), bytes.into());
            json!({"digest": digest(bytes), "size": bytes.len()})
        };
        let digests: Vec<_> = layers.iter().map(|layer| digest(layer)).collect();
        let mut config = json!({"architecture": ARCHITECTURE, "rootfs": {"diff_ids": digests}});
        edit(&mut config);
        let layers: Vec<_> = layers.iter().map(|layer| add(layer)).collect();
        let manifest = json!({"config": add(config.to_string().as_bytes()), "layers": layers});
        let [mut ours, mut other] = [add(manifest.to_string().as_bytes()), add(b"{}")];
        ours["platform"] = json!({"os": "linux", "architecture": ARCHITECTURE});
        other["platform"] = json!({"os": "linux", "architecture": OTHER_ARCHITECTURE});
        other["digest"] = format!("sha512:{}", "0".repeat(128)).into();
        let index = json!({"manifests": [other, ours]}).to_string();
        add(index.as_bytes());
        Self {
            layers: digests,
            index: digest(index.as_bytes()),
            ..image
        }
    }

    /// As a registry that works would.
    pub fn answer(&self, request: &Request) -> Reply {
        let last = request.path.rsplit('/').next().unwrap();
        let digest = if last.contains(':') {
            last
        } else {
            &self.index
        };
        let range = request.header("range").strip_prefix("bytes=");
        let from = range.map(|range| range.trim_end_matches('-').parse().unwrap());
        match (self.blobs.get(digest), from) {
            (None, _) => Reply::status(404),
            (Some(blob), None) => Reply::ok(&blob[..]),
            (Some(blob), Some(from)) => Reply {
                status: 206,
                ..Reply::ok(&blob[from..])
            },
        }
    }

    /// Serves the image, with `twist` changing the answers for its top layer.
    pub fn serve(
        &self,
        twist: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static,
    ) -> Server {
        let image = self.clone();
        Server::start(move |request| match image.answer(request) {
            reply if request.path.ends_with(image.layers.last().unwrap()) => twist(request, reply),
            reply => reply,
        })
    }
}

//! A session: a connection on which the client is the server, and has what a build needs.

use std::{
    collections::HashMap,
    io,
    sync::Arc,
    task::{Context, Poll},
};

use bollard_buildkit_proto::moby::{
    buildkit::secrets::v1::{GetSecretRequest, GetSecretResponse},
    filesync::v1::{CredentialsRequest, CredentialsResponse},
    upload::v1::BytesMessage,
};
use bytes::Bytes;
use futures_util::{FutureExt, Stream, TryStreamExt, future::BoxFuture, stream};
use hyper::{HeaderMap, Uri, body::Incoming, client::conn::http2, http::uri::PathAndQuery, rt};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::{sync::watch, time::timeout};
use tokio_util::io::{ReaderStream, StreamReader};
use tonic::{Code, Request, Status, Streaming, body::Body, client::Grpc};
use tonic_prost::ProstCodec;

use super::{Reply, Result, once, solve::PATIENCE};
use crate::{
    api::{
        docker::{self, Error, http::Call},
        transfer::BodyReader,
    },
    build::Answer,
    image::Login,
};

/// How much of a context may be on its way.
const WINDOW_BYTES: u32 = 4 << 20;
/// How much may wait for a client that has tunnelled its session.
const TUNNEL_BYTES: usize = 64 << 10;

/// The open sessions by their ids.
#[derive(Clone, Default)]
pub struct Sessions(Arc<watch::Sender<HashMap<String, Session>>>);

#[derive(Clone)]
pub struct Session(http2::SendRequest<Body>);

fn id_in(headers: &HeaderMap) -> std::result::Result<String, Error> {
    let id = headers.get("x-docker-expose-session-uuid");
    id.and_then(|id| Some(id.to_str().ok()?.to_owned()))
        .ok_or_else(|| Error::invalid("the session has no id"))
}

/// A session on a connection of its own.
pub fn open_session(call: Call, sessions: Sessions) -> docker::Result {
    let id = id_in(&call.headers)?;
    call.upgrade_to_http2(move |connection| sessions.hold(id, connection))
}

/// A session whose bytes travel in the messages of a call. Bake opens one so for a context that
/// several targets share.
pub(super) async fn tunnel_session(call: hyper::Request<Incoming>, sessions: Sessions) -> Reply {
    let id = id_in(call.headers()).map_err(Status::from);
    let open = |theirs: Streaming<BytesMessage>| async move {
        let theirs = theirs
            .map_ok(|piece| Bytes::from(piece.data))
            .map_err(io::Error::other);
        let (ours, to_them) = tokio::io::duplex(TUNNEL_BYTES);
        let connection = tokio::io::join(StreamReader::new(theirs), to_them);
        tokio::spawn(sessions.hold(id?, TokioIo::new(connection)));
        Ok(ReaderStream::new(ours)
            .map_ok(|data| BytesMessage { data: data.into() })
            .map_err(Status::from))
    };
    tonic::server::Grpc::new(ProstCodec::default())
        .streaming(once(open), call)
        .await
}

impl Sessions {
    /// Lists the session for as long as its connection lasts.
    async fn hold(
        self,
        id: String,
        connection: impl rt::Read + rt::Write + Unpin + Send + 'static,
    ) {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(2 * WINDOW_BYTES);
        if let Ok((sender, connection)) = builder.handshake(connection).await {
            self.0
                .send_modify(|all| drop(all.insert(id.clone(), Session(sender))));
            let _ = connection.await;
            self.0.send_modify(|all| drop(all.remove(&id)));
        }
    }

    /// A client opens it beside its first call, so it may be late.
    pub async fn find(&self, id: &str) -> Result<Session> {
        let mut all = self.0.subscribe();
        let found = timeout(PATIENCE, all.wait_for(|all| all.contains_key(id))).await;
        let found = found.ok().and_then(|all| all.ok()?.get(id).cloned());
        found.ok_or_else(|| Status::unknown(format!("no active session for {id}")))
    }
}

impl tower::Service<hyper::Request<Body>> for Session {
    type Response = hyper::Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<Self::Response>>;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<hyper::Result<()>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: hyper::Request<Body>) -> Self::Future {
        self.0.send_request(request).boxed()
    }
}

impl Session {
    fn client(&self) -> Grpc<Self> {
        Grpc::with_origin(self.clone(), Uri::from_static("http://localhost"))
    }

    /// `None` if the client has no such thing, or no such service.
    async fn ask<In, Out>(&self, path: &'static str, question: In) -> Result<Option<Out>>
    where
        In: Message + 'static,
        Out: Message + Default + 'static,
    {
        let path = PathAndQuery::from_static(path);
        match self
            .client()
            .unary(Request::new(question), path, ProstCodec::default())
            .await
        {
            Err(status) if [Code::NotFound, Code::Unimplemented].contains(&status.code()) => {
                Ok(None)
            }
            answer => Ok(Some(answer?.into_inner())),
        }
    }

    /// Each value of `metadata` is plain ASCII.
    pub(super) async fn talk<In, Out>(
        &self,
        path: &'static str,
        metadata: Vec<(&'static str, String)>,
        ours: impl Stream<Item = In> + Send + 'static,
    ) -> Result<Streaming<Out>>
    where
        In: Message + 'static,
        Out: Message + Default + 'static,
    {
        let mut request = Request::new(ours);
        for (name, value) in metadata {
            let value = value
                .parse()
                .map_err(|_| Status::invalid_argument(format!("invalid {name}")))?;
            request.metadata_mut().append(name, value);
        }
        let path = PathAndQuery::from_static(path);
        Ok(self
            .client()
            .streaming(request, path, ProstCodec::default())
            .await?
            .into_inner())
    }

    pub async fn secret(&self, id: String) -> Result<Answer> {
        let question = GetSecretRequest {
            id,
            ..Default::default()
        };
        let secret: Option<GetSecretResponse> = self
            .ask("/moby.buildkit.secrets.v1.Secrets/GetSecret", question)
            .await?;
        Ok(secret.map_or(Answer::Nothing, |secret| Answer::Secret(secret.data)))
    }

    pub async fn login(&self, registry: String) -> Result<Answer> {
        let host = if registry == "docker.io" {
            "registry-1.docker.io".into()
        } else {
            registry
        };
        let found: Option<CredentialsResponse> = self
            .ask(
                "/moby.filesync.v1.Auth/Credentials",
                CredentialsRequest { host },
            )
            .await?;
        let found = found.filter(|it| !it.secret.is_empty());
        Ok(found.map_or(Answer::Nothing, |it| {
            Answer::Login(Login::new(it.username, it.secret))
        }))
    }

    /// The archive that the client has read from its stdin.
    pub async fn upload(&self, path: &str) -> Result<BodyReader> {
        let metadata = vec![
            ("urlpath", path.into()),
            ("urlhost", "buildkit-session".into()),
        ];
        let pieces: Streaming<BytesMessage> = self
            .talk(
                "/moby.upload.v1.Upload/Pull",
                metadata,
                stream::empty::<BytesMessage>(),
            )
            .await?;
        Ok(BodyReader::new(axum::body::Body::from_stream(
            pieces.map_ok(|piece| piece.data),
        )))
    }
}

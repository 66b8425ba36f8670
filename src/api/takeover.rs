//! An answer after whose head the connection carries raw bytes both ways, though its client has asked
//! for no upgrade. Docker does that, and the HTTP library has no such answer.

use axum::response::Response;
use bytes::Bytes;
use tokio::{io::AsyncWriteExt, net::UnixStream, sync::mpsc};

/// A connection, and what its client has sent behind its request.
pub type Taken = (UnixStream, Bytes);

/// In the extensions of such an answer.
#[derive(Clone)]
pub struct Takeover(mpsc::Sender<Taken>);

impl Takeover {
    /// The future gives the connection once the head is written, or nothing if the client has gone.
    pub fn ask(response: &mut Response) -> impl Future<Output = Option<Taken>> + use<> {
        let (sender, mut taken) = mpsc::channel(1);
        response.extensions_mut().insert(Self(sender));
        async move { taken.recv().await }
    }

    pub fn is_asked_by(response: &Response) -> bool {
        response.extensions().get::<Self>().is_some()
    }

    /// Writes the head of `response`, and gives the connection to whoever has asked for it.
    pub async fn grant(response: Response, (mut socket, unread): Taken) {
        let (mut parts, _) = response.into_parts();
        let mut head = format!("HTTP/1.1 {}\r\n", parts.status).into_bytes();
        for (name, value) in &parts.headers {
            head.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
        }
        head.extend(b"\r\n");
        if let Some(Self(taker)) = parts.extensions.remove()
            && socket.write_all(&head).await.is_ok()
        {
            let _ = taker.send((socket, unread)).await;
        }
    }
}

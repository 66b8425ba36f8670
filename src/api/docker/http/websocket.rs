//! A process's input and output as the messages of a WebSocket.

use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use hyper::{StatusCode, header, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::sync::mpsc;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        handshake::derive_accept_key,
        protocol::{Role, WebSocketConfig},
    },
};

use super::Piece;

const MAX_MESSAGE_BYTES: usize = 1 << 20;

/// `key` is the client's.
pub fn accept(
    key: &[u8],
    upgrade: OnUpgrade,
    typed: mpsc::Sender<Bytes>,
    written: mpsc::Receiver<Piece>,
) -> Response {
    tokio::spawn(relay(upgrade, typed, written));
    let headers = [
        (header::CONNECTION, "Upgrade".into()),
        (header::UPGRADE, "websocket".into()),
        (header::SEC_WEBSOCKET_ACCEPT, derive_accept_key(key)),
    ];
    (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
}

async fn relay(upgrade: OnUpgrade, typed: mpsc::Sender<Bytes>, mut written: mpsc::Receiver<Piece>) {
    let Ok(connection) = upgrade.await else {
        return;
    };
    let limits = WebSocketConfig::default()
        .max_message_size(Some(MAX_MESSAGE_BYTES))
        .max_frame_size(Some(MAX_MESSAGE_BYTES));
    let connection = TokioIo::new(connection);
    let socket = WebSocketStream::from_raw_socket(connection, Role::Server, Some(limits)).await;
    let (mut writer, mut reader) = socket.split();
    let input = async {
        while let Some(Ok(message)) = reader.next().await {
            // No bytes would stand for the end of the input.
            if (message.is_binary() || message.is_text()) && !message.is_empty() {
                let _ = typed.send(message.into_data()).await;
            }
        }
    };
    let output = async {
        while let Some(Ok(bytes)) = written.recv().await
            && writer.send(Message::Binary(bytes)).await.is_ok()
        {}
        let _ = writer.close().await;
    };
    tokio::select! {
        () = input => {}
        () = output => {}
    }
}

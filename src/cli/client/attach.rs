//! Passes this process's input on to a container of the server.

use std::io::{self, Read};

use bytes::Bytes;
use hyper::Method;

use super::{block_on, http::Server};
use crate::{
    cli::{Error, Global, Result},
    engine::exec::CHUNK_BYTES,
    spec::Id,
};

/// Until the end of the input, which is passed on too. It blocks.
pub fn feed(global: &Global, id: &Id) -> Result {
    let (server, mut buffer) = (Server::new(global.path()?), vec![0; CHUNK_BYTES]);
    block_on(async {
        loop {
            let count = io::stdin()
                .read(&mut buffer)
                .map_err(|error| Error::io("cannot read stdin", error))?;
            let path = format!("/v1/containers/{id}/stdin?close={}", count == 0);
            server
                .open(
                    Method::POST,
                    &path,
                    Bytes::copy_from_slice(&buffer[..count]),
                )
                .await?;
            if count == 0 {
                return Ok(());
            }
        }
    })
}

//! The pipes between the containers of a run, and the order in which those end.
//!
//! The jobs hold the two ends themselves, so no byte passes through the engine. A job that ends
//! because its peer has can be the first to be reported, since a process closes its pipes before it
//! is gone. So the engine keeps a reading end of each pipe. That tells it when the writer hangs up,
//! and spares the writer its SIGPIPE until the reader's end is known.

use std::{
    future::pending,
    io,
    mem::MaybeUninit,
    os::fd::OwnedFd,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use rustix::{
    event::{
        PollFlags, Timespec,
        epoll::{self, CreateFlags, EventData, EventFlags},
    },
    fs::{Mode, fchmod},
    pipe::{PipeFlags, pipe_with},
};

use crate::{
    engine::container::Container,
    lifecycle::Step,
    ring::Fd,
    spec::{Run, State, Timestamp},
};

/// A job that hangs up longer before its end has only closed its stdout.
const ENDING: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Pipes {
    /// The engine's copy of each container's stdin.
    readers: Vec<Option<OwnedFd>>,
    /// An epoll set, which lists hang-ups in the order in which they happened, however late it is
    /// asked. The ring promises no order among its completions.
    hangups: Option<Fd>,
}

/// One container's stdin and stdout.
type Ends = [Option<OwnedFd>; 2];

impl Pipes {
    /// Also gives the ends of each container, in order.
    pub fn new(run: &Run) -> io::Result<(Self, Vec<Ends>)> {
        let mut ends = Vec::from_iter(run.containers.keys().map(|_| Ends::default()));
        if run.pipes.is_empty() {
            return Ok((Self::default(), ends));
        }
        let index = |name| {
            let found = run.containers.keys().position(|key| key == name);
            found.ok_or(io::ErrorKind::NotFound)
        };
        let mut readers = Vec::from_iter(ends.iter().map(|_| None));
        let hangups = epoll::create(CreateFlags::CLOEXEC)?;
        for pipe in &run.pipes {
            let (from, to) = (index(&pipe.from)?, index(&pipe.to)?);
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
            // So that any user can open it again as `/dev/stdin` or `/dev/stdout`.
            fchmod(&reader, Mode::from_raw_mode(0o666))?;
            let writers_index = EventData::new_u64(from as u64);
            let once = EventFlags::HUP | EventFlags::ONESHOT;
            epoll::add(&hangups, &reader, writers_index, once)?;
            ends[to][0] = Some(reader.try_clone()?);
            ends[from][1] = Some(writer);
            readers[to] = Some(reader);
        }
        let hangups = Some(hangups.into());
        Ok((Self { readers, hangups }, ends))
    }

    /// Waits for the end of every container, and gives their indexes in that order.
    pub async fn order_of_ends(mut self, containers: &[&Container]) -> Vec<usize> {
        let end = async |index: usize| {
            containers[index].until(|it| it.step() > Step::Kill).await;
            index
        };
        let mut ends = FuturesUnordered::from_iter((0..containers.len()).map(end));
        // An entry for a hang-up stands for the end that follows it, unless that is long in coming.
        let mut order: Vec<(usize, Instant)> = Vec::new();
        let mut has_ended = vec![false; containers.len()];
        while !ends.is_empty() {
            let ended = tokio::select! {
                ended = ends.next() => ended,
                () = self.until_hangup() => None,
            };
            let now = Instant::now();
            let writers = self.take_hangups().into_iter();
            order.extend(writers.filter(|it| !has_ended[*it]).map(|it| (it, now)));
            if let Some(ended) = ended {
                has_ended[ended] = true;
                let dated = containers[ended]
                    .machine()
                    .status()
                    .times
                    .get(&State::Destroying)
                    .copied();
                let ago = dated.map_or(Duration::ZERO, |at| Timestamp::now().since(at));
                order.retain(|&(index, at)| index != ended || now - at < ENDING + ago);
                if order.iter().all(|&(index, _)| index != ended) {
                    order.push((ended, now));
                }
                drop(self.readers.get_mut(ended).and_then(Option::take));
            }
        }
        order.into_iter().map(|(index, _)| index).collect()
    }

    async fn until_hangup(&self) {
        match &self.hangups {
            Some(set) if set.poll(PollFlags::IN).await.is_ok() => {}
            // They are still taken at each end.
            _ => pending().await,
        }
    }

    /// The containers that have hung up since the last call.
    fn take_hangups(&self) -> Vec<usize> {
        let mut events = [const { MaybeUninit::<epoll::Event>::uninit() }; Run::MAX_CONTAINERS];
        let at_once = Some(&Timespec::default());
        match (self.hangups.as_ref()).map(|set| epoll::wait(set, &mut events, at_once)) {
            Some(Ok((events, _))) => events.iter().map(|it| it.data.u64() as usize).collect(),
            _ => Vec::new(),
        }
    }
}

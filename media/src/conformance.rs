//! The checks that every media must pass, for the authors of new ones.
//!
//! ```
//! use twinlane_media::{conformance, sim};
//!
//! conformance::check(conformance::Profile::STREAM, || {
//!     let cable = sim::Cable::new(sim::Config::default());
//!     (cable.end(), cable.end())
//! });
//! ```

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use twinlane_memory::{Gather, LiveView, Mapping, Shared, Span, View};

use crate::{Body, Frames, Instant, Link, Media, Receiver, Route, Run, TxItem};

const PATIENCE: Duration = Duration::from_secs(60);

/// What a media's frames and path are like.
#[derive(Clone, Copy, Debug)]
pub struct Profile {
    /// Makes bytes, up to the media's limit, into a frame that it can carry.
    pub frame: fn(Vec<u8>) -> Vec<u8>,
    /// Whether a sender is held up, rather than frames lost, when the receiver does not keep up.
    pub flow_control: bool,
}

impl Profile {
    /// Any bytes, and nothing lost.
    pub const STREAM: Self = Self { frame: |bytes| bytes, flow_control: true };
    /// Any bytes.
    pub const DATAGRAM: Self = Self { flow_control: false, ..Self::STREAM };
    /// A 29-bit identifier and data.
    pub const CAN: Self = Self {
        frame: |mut bytes| {
            bytes.resize(bytes.len().max(4), 0);
            bytes[3] &= 0x1f;
            bytes
        },
        flow_control: false,
    };
}

/// Runs every check, each on a new pair of media that are joined by a path that loses nothing.
///
/// # Panics
/// When a check fails.
pub fn check<A: Media, B: Media>(profile: Profile, mut pair: impl FnMut() -> (A, B)) {
    let checks: [fn(&mut Bench<A, B>); 9] = [
        injected_frames_arrive_one_by_one,
        the_frames_of_a_run_arrive_one_by_one,
        frames_arrive_whole_and_in_order,
        what_is_not_taken_stays_with_the_caller,
        items_over_the_limits_fail_alone,
        held_frames_do_not_break_the_link,
        placed_payloads_land_where_the_receiver_says,
        the_descriptor_announces_a_frame,
        a_reset_completes_every_item,
    ];
    for check in checks {
        let (a, b) = pair();
        let mut bench = Bench { a, b, profile, now: Instant::now(), inbox: Inbox::default() };
        bench
            .until("both links are up", |bench| [bench.a.link(), bench.b.link()].iter().all(is_up));
        check(&mut bench);
        bench.until("every item completes", |bench| bench.a.counters().in_flight() == 0);
        bench.inbox = Inbox::default();
        assert_eq!(bench.a.tx_memory().statistics().in_use, 0, "TX memory leaked");
        let rx = bench.b.rx_memory();
        drop(bench);
        assert_eq!(rx.statistics().in_use, 0, "RX memory leaked");
    }
}

fn is_up(link: &Link) -> bool {
    matches!(link, Link::Up { .. })
}

/// `a` sends to `b`.
struct Bench<A, B> {
    a: A,
    b: B,
    profile: Profile,
    now: Instant,
    inbox: Inbox,
}

#[derive(Default)]
struct Inbox {
    frames: Vec<Shared>,
    /// Each placed payload, but for its first tenth, which is skipped.
    placed: Vec<Vec<u8>>,
    placed_whole: usize,
}

const UNWANTED: &[u8] = b"no";

impl Receiver for Inbox {
    fn frame(&mut self, frame: Shared) {
        self.frames.push(frame);
    }

    fn place(&mut self, header: &[u8], body: &mut dyn Body) {
        if header == UNWANTED {
            return;
        }
        if self.placed.len() == self.placed_whole {
            self.placed.push(vec![0; body.remaining()]);
        }
        let bytes = &mut self.placed[self.placed_whole];
        let skipped = bytes.len() / 10;
        while body.offset() < skipped && body.skip(skipped - body.offset()) > 0 {}
        while body.offset() >= skipped && body.write_to((&mut bytes[body.offset()..]).into()) > 0 {}
        self.placed_whole += usize::from(body.remaining() == 0);
    }
}

impl<A: Media, B: Media> Bench<A, B> {
    fn until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        let give_up = Instant::now() + PATIENCE;
        while !done(self) {
            assert!(Instant::now() < give_up, "timed out waiting until {what}");
            self.now += Duration::from_micros(50);
            self.a.poll(self.now, &mut drop::<Shared>);
            self.b.poll(self.now, &mut self.inbox);
        }
    }

    fn send(&mut self, item: TxItem) {
        let mut item = Some(item).into_iter();
        self.until("an item is taken", |bench| {
            bench.a.submit(bench.now, &mut item);
            item.len() == 0
        });
    }

    fn frame(&self, seed: usize, len: usize) -> Vec<u8> {
        (self.profile.frame)(pattern(seed, len))
    }

    /// `view`, or a copy of it that `a` can reach.
    fn reachable(&self, view: View) -> View {
        if self.a.reaches(&view) {
            return view;
        }
        let mut copy =
            self.a.tx_memory().buffer(view.span().len()).expect("TX memory for a payload");
        view.span().copy_to(&mut copy);
        copy.into()
    }

    /// An item of `bytes`, cut into a header, two views and a tail.
    fn item(&self, bytes: &[u8]) -> TxItem {
        let (header_len, tail_len) = (bytes.len().min(3), usize::from(bytes.len() > 4));
        let (header, rest) = bytes.split_at(header_len);
        let (payload, tail) = rest.split_at(rest.len() - tail_len);
        let mut views = Gather::new();
        for part in payload.chunks(payload.len() / 2 + 1) {
            views
                .push(self.reachable(Shared::from_owner(part.to_vec()).into()))
                .expect("room for two views");
        }
        let framing =
            self.a.tx_memory().copy_of(&[header, tail].concat()).expect("TX memory for a header");
        TxItem::new(framing, header_len, views)
    }
}

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((at * 7 + seed) % 251) as u8).collect()
}

fn frames_arrive_whole_and_in_order<A: Media, B: Media>(bench: &mut Bench<A, B>) {
    let most = bench.a.limits().frame;
    let sizes = [1, 2, 7, 8, 63, 1000, most / 3, most, most - 1, 5].map(|size| size.clamp(1, most));
    for (number, size) in sizes.into_iter().enumerate() {
        bench.send(bench.item(&bench.frame(number, size)));
    }
    bench.until("the frames arrive", |bench| bench.inbox.frames.len() == sizes.len());
    for (number, frame) in bench.inbox.frames.iter().enumerate() {
        assert!(**frame == bench.frame(number, sizes[number]), "frame {number} changed");
        assert!(
            bench.b.rx_memory().contains(Span::from(&**frame)),
            "a frame is outside the RX memory"
        );
    }
    bench.until("the items complete", |bench| bench.a.counters().in_flight() == 0);
    let total = bench.inbox.frames.iter().map(|frame| frame.len() as u64).sum();
    assert_eq!((bench.a.counters().bytes_sent, bench.b.counters().bytes_received), (total, total));
}

fn what_is_not_taken_stays_with_the_caller<A: Media, B: Media>(bench: &mut Bench<A, B>) {
    let size = bench.a.limits().frame.min(9000);
    let mut sent = 0;
    // With nobody reading, the media must stop taking items, or they exhaust its memory.
    while sent < if bench.profile.flow_control { 50_000 } else { 20 } {
        let mut item = Some(bench.item(&bench.frame(sent, size))).into_iter();
        bench.a.submit(bench.now, &mut item);
        if item.len() == 1 {
            break;
        }
        sent += 1;
    }
    assert_eq!(bench.a.counters().accepted, sent as u64);
    let mut received = 0;
    bench.until("all that was taken arrives", |bench| {
        for frame in std::mem::take(&mut bench.inbox.frames) {
            assert!(*frame == bench.frame(received, size), "frame {received} changed");
            received += 1;
        }
        received == sent
    });
}

fn items_over_the_limits_fail_alone<A: Media, B: Media>(bench: &mut Bench<A, B>) {
    bench.send(bench.item(&pattern(0, bench.a.limits().largest + 1)));
    bench.send(bench.item(b"nex\x01t"));
    bench.until("the next frame arrives", |bench| !bench.inbox.frames.is_empty());
    assert_eq!((&*bench.inbox.frames[0], bench.a.counters().failed), (&b"nex\x01t"[..], 1));
}

fn held_frames_do_not_break_the_link<A: Media, B: Media>(bench: &mut Bench<A, B>) {
    let (bytes, link) = (bench.frame(0, bench.a.limits().frame), bench.b.link());
    let refusals = |bench: &Bench<A, B>| bench.b.rx_memory().statistics().failures;
    while refusals(bench) == 0 {
        let held = bench.inbox.frames.len();
        bench.send(bench.item(&bytes));
        bench.until("a frame arrives or is refused", |bench| {
            bench.inbox.frames.len() > held || refusals(bench) > 0
        });
    }
    bench.inbox.frames.clear();
    bench.send(bench.item(b"aft\x01er"));
    bench.until("frames arrive again", |bench| {
        bench.inbox.frames.iter().any(|frame| **frame == *b"aft\x01er")
    });
    assert_eq!(bench.b.link(), link);
}

fn placed_payloads_land_where_the_receiver_says<A: Media, B: Media>(bench: &mut Bench<A, B>) {
    let Some(most) = bench.a.limits().placement else { return };
    let bytes = pattern(1, most + 9);
    let mut file = File::from(
        rustix::fs::memfd_create("payload", rustix::fs::MemfdFlags::CLOEXEC).expect("a file"),
    );
    file.write_all(&bytes).expect("room in the file");
    let live = LiveView::new(
        Arc::new(Mapping::sendable(file, bytes.len()).expect("a mapping")),
        0..bytes.len(),
    );
    let mut expected = Vec::new();
    for source in [View::from(live), Shared::from_owner(bytes.clone()).into()] {
        let most =
            if bench.a.reaches(&source) { most } else { most.min(bench.a.tx_memory().largest()) };
        for (header, range) in [(&b"yes"[..], 9..9 + most), (UNWANTED, 0..most), (b"yes", 5..6)] {
            let payload = bench.reachable(source.slice(range.clone()));
            bench.send(TxItem::placed(
                bench.a.tx_memory().copy_of(header).expect("a header"),
                payload.into(),
            ));
            bench.send(bench.item(b"between"));
            let mut landed = bytes[range.clone()].to_vec();
            landed[..range.len() / 10].fill(0);
            expected.extend((header != UNWANTED).then_some(landed));
        }
    }
    bench.until("the payloads arrive", |bench| {
        bench.inbox.frames.len() == 6 && bench.inbox.placed_whole == 4
    });
    assert!(bench.inbox.placed == expected, "a placed payload changed");
    assert!(bench.inbox.frames.iter().all(|frame| **frame == *b"between"));
}

fn the_descriptor_announces_a_frame<A: Media, B: Media>(bench: &mut Bench<A, B>) {
    let readable = |bench: &Bench<A, B>| {
        let mut watched = [PollFd::from_borrowed_fd(bench.b.descriptor()?, PollFlags::IN)];
        Some(rustix::event::poll(&mut watched, Some(&Timespec::default())) == Ok(1))
    };
    let idle = |bench: &mut Bench<A, B>| {
        [bench.a.poll_at(), bench.b.poll_at()].iter().all(|at| *at > bench.now)
            && readable(bench) != Some(true)
    };
    bench.until("the media is idle", idle);
    bench.send(bench.item(b"wake"));
    let give_up = Instant::now() + PATIENCE;
    while readable(bench) == Some(false) {
        assert!(Instant::now() < give_up, "a frame did not make the media readable");
        bench.a.poll(bench.now, &mut drop::<Shared>);
    }
    bench.until("the frame arrives", |bench| !bench.inbox.frames.is_empty());
    bench.until("the media is drained", idle);
}

fn a_reset_completes_every_item<A: Media, B: Media>(bench: &mut Bench<A, B>) {
    let (before, bytes) = (bench.a.link(), pattern(0, bench.a.limits().frame));
    let items: Vec<_> = (0..4).map(|_| bench.item(&bytes)).collect();
    bench.a.submit(bench.now, &mut items.into_iter());
    bench.a.reset(bench.now);
    assert_eq!(bench.a.counters().in_flight(), 0);
    assert_ne!(bench.a.link(), before, "the epoch did not end");
}

fn the_frames_of_a_run_arrive_one_by_one<A: Media, B: Media>(bench: &mut Bench<A, B>) {
    let limits = bench.a.limits();
    for (frames, stride) in
        [(limits.run, limits.frame - 3), (2, 5)].into_iter().filter(|_| limits.run > 1)
    {
        // A header of two bytes, a trailer of one, and a tail that begins in the last frame but one.
        let body = pattern(frames, (frames - 1) * stride + 2);
        let (payload, tail) = body.split_at(body.len() - 3);
        let framing = [&pattern(9, frames * 3)[..], tail].concat();
        let frame = |(own, share): (&[u8], &[u8])| [&own[..2], share, &own[2..]].concat();
        let expected: Vec<_> = framing.chunks(3).zip(body.chunks(stride)).map(frame).collect();
        let run = Run { frames: frames as u16, header: 2, trailer: 1, stride: stride as u16 };
        let payload = bench.reachable(Shared::from_owner(payload.to_vec()).into());
        bench.send(TxItem::run(
            bench.a.tx_memory().copy_of(&framing).expect("TX memory"),
            run,
            payload.into(),
            Route::to(0),
        ));
        bench.until("the run arrives", |bench| bench.inbox.frames.len() == frames);
        assert!(
            bench.inbox.frames.drain(..).map(|frame| frame.to_vec()).eq(expected),
            "a run changed"
        );
    }
}

fn injected_frames_arrive_one_by_one<A: Media, B: Media>(bench: &mut Bench<A, B>) {
    if !bench.a.injects() {
        return;
    }
    let limits = bench.a.limits();
    let size = limits.frame.min(100);
    let mut frames: Vec<_> = (1..limits.run.min(3)).map(|seed| bench.frame(seed, size)).collect();
    frames.push(bench.frame(0, size.min(9)));
    let mut bytes = frames.concat();
    // It may refuse several, but then sends none of them.
    if !bench.a.inject(Frames { bytes: &bytes, size, route: Route::to(0) }) {
        (bytes, frames) = (bench.frame(7, size), vec![bench.frame(7, size)]);
        assert!(bench.a.inject(Frames { bytes: &bytes, size, route: Route::to(0) }), "refused");
    }
    bench.until("the frames arrive", |bench| bench.inbox.frames.len() == frames.len());
    assert!(bench.inbox.frames.iter().map(|frame| frame.to_vec()).eq(frames), "a frame changed");
    assert_eq!((bench.a.counters().sent, bench.a.counters().bytes_sent), (1, bytes.len() as u64));
}

//! Queues and fan-out, under a lizard that knows nothing of flows.

use std::time::Duration;

use twinlane::lizard::{Cut, Lizard};
use twinlane::media::sim::{Cable, Config, Sim};
use twinlane::media::{Instant, Limits, Media, TxItem};
use twinlane::memory::{Buffer, Gather, Shared};
use twinlane::transport::*;

/// Cuts a payload into pieces of 100 bytes, between a tag and a tail.
struct Tagged;

impl Lizard for Tagged {
    type Metadata = u8;

    fn framing_size(&self, _: &u8, _: usize, _: usize, _: &Limits) -> usize {
        2
    }

    fn cut(
        &self,
        tag: &u8,
        payload: &mut Gather,
        offset: usize,
        _: &Limits,
        mut framing: Buffer,
    ) -> Option<Cut> {
        let end = payload.len().min(offset + 100);
        framing.copy_from_slice(&[*tag, b'.']);
        Some(Cut {
            item: TxItem::new(framing, 1, payload.slice(offset..end)),
            next: (end < payload.len()).then_some(end),
        })
    }
}

type TestLeg = Leg<Sim, Tagged, 32>;

/// Legs whose media take one item at a time, and their far ends.
fn legs<const N: usize>(own_memory_only: [bool; N], quota: usize) -> ([TestLeg; N], [Sim; N]) {
    let limits = Limits::of(1024, 1, None);
    let config = Config { limits, in_flight: 1, latency: Duration::ZERO, ..Config::default() };
    let cables =
        own_memory_only.map(|own_memory_only| Cable::new(Config { own_memory_only, ..config }));
    let far = cables.each_ref().map(Cable::end);
    (cables.map(|cable| Leg::new(cable.end(), Tagged, quota)), far)
}

fn send(
    legs: &mut [TestLeg],
    tag: u8,
    priority: Priority,
    payload: Payload<'_>,
) -> Result<(), SendError> {
    let transfer = Transfer { metadata: tag, priority, deadline: Instant(1_000_000) };
    fan_out(legs, &mut vec![Delivery::Wanted; legs.len()], &transfer, payload)
}

fn deliver(leg: &mut TestLeg, far: &mut Sim, most: usize) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    for _ in 0..most {
        leg.flush(Instant(0));
        far.poll(Instant::NEVER, &mut |frame: Shared| frames.push(frame.to_vec()));
    }
    frames
}

/// Sends a payload on legs of the given reach, and returns the copies that this took.
fn copies<const N: usize>(
    own_memory_only: [bool; N],
    payload: impl Fn(&mut [TestLeg; N], &[u8; 90]),
) -> u64 {
    let (mut legs, mut far) = legs(own_memory_only, 1 << 20);
    let bytes = std::array::from_fn(|at| at as u8);
    let blocks = |legs: &[TestLeg; N]| {
        legs.iter().map(|leg| leg.media().tx_memory().statistics().in_use).sum::<usize>()
    };
    payload(&mut legs, &bytes);
    let (counted, held) = (legs.iter().map(|leg| leg.counters().copies).sum(), blocks(&legs) - N);
    assert!(held as u64 >= counted && held as u64 <= counted + 1, "copies and blocks disagree");
    for (leg, far) in legs.iter_mut().zip(&mut far) {
        assert_eq!(deliver(leg, far, 2), [[b"t", &bytes[..], b"."].concat()]);
    }
    assert_eq!(blocks(&legs), 0);
    counted
}

#[test]
fn borrowed_bytes_are_copied_once_for_each_memory_domain() {
    fn borrowed<const N: usize>(legs: &mut [TestLeg; N], bytes: &[u8; 90]) {
        send(legs, b't', Priority::Nominal, Payload::Borrowed(&&[&bytes[..30], &bytes[30..]][..]))
            .unwrap();
    }
    assert_eq!(copies([false; 4], borrowed), 1);
    assert_eq!(copies([true; 3], borrowed), 3);
    assert_eq!(copies([false, true, false, true], borrowed), 2);
}

#[test]
fn views_are_copied_only_for_media_that_cannot_reach_them() {
    fn shared<const N: usize>(legs: &mut [TestLeg; N], bytes: &[u8; 90]) {
        send(legs, b't', Priority::Nominal, Payload::Views(&Shared::from_owner(*bytes).into()))
            .unwrap();
    }
    fn loaned<const N: usize>(legs: &mut [TestLeg; N], bytes: &[u8; 90]) {
        let loan = legs[0].media().tx_memory().copy_of(bytes).unwrap();
        send(legs, b't', Priority::Nominal, Payload::Views(&loan.into())).unwrap();
    }
    assert_eq!(copies([false; 4], shared), 0);
    assert_eq!(copies([false, true, true], shared), 2);
    assert_eq!(copies([true, false, true], loaned), 1);
}

#[test]
fn an_urgent_transfer_overtakes_between_two_frames() {
    let (mut legs, [mut far]) = legs([false], 1 << 20);
    for (tag, size) in [(b'a', 300), (b'b', 1)] {
        send(&mut legs, tag, Priority::Low, Payload::Borrowed(&&[&vec![0; size][..]][..])).unwrap();
    }
    let mut frames = deliver(&mut legs[0], &mut far, 1);
    send(&mut legs, b'!', Priority::Fast, Payload::Views(&Gather::new())).unwrap();
    frames.extend(deliver(&mut legs[0], &mut far, 9));
    assert_eq!(frames.iter().map(|frame| frame[0]).collect::<Vec<_>>(), b"a!aab");
}

#[test]
fn a_stalled_leg_fills_only_its_quota_and_then_lets_go() {
    let (mut legs, [_stalled, mut far]) = legs([false; 2], 8192);
    for tag in 0..200 {
        send(&mut legs, tag, Priority::Low, Payload::Borrowed(&&[&[tag; 100][..]][..])).unwrap();
        assert_eq!(deliver(&mut legs[1], &mut far, 1)[0][0], tag);
    }
    let in_use = |leg: &TestLeg| leg.media().tx_memory().statistics().bytes_in_use;
    assert!(
        in_use(&legs[0]) <= 8192 && in_use(&legs[1]) <= 1024,
        "the healthy leg's pool is tied up"
    );
    assert_eq!(legs[0].admits(Priority::Low), Err(Refusal::Full));
    assert_eq!(legs[0].admits(Priority::Immediate), Ok(()));

    legs[0].expire(Instant(1_000_001));
    let counters = legs[0].counters();
    assert_eq!(
        (counters.expired + counters.refused, in_use(&legs[0]) + in_use(&legs[1])),
        (200, 0)
    );
}

#[test]
fn a_send_fails_only_when_every_leg_does_and_then_leaks_nothing() {
    let (mut legs, [first, second]) = legs([true; 2], 1 << 20);
    let too_large =
        send(&mut legs, 0, Priority::Nominal, Payload::Borrowed(&&[&vec![0; 1 << 20][..]][..]));
    assert!(matches!(too_large, Err(SendError::Refused { leg: 0, refusal: Refusal::Memory(_) })));
    drop(first);
    legs[0].follow_link();
    assert_eq!(send(&mut legs, 0, Priority::Nominal, Payload::Borrowed(&&[&b"x"[..]][..])), Ok(()));
    drop(second);
    legs[1].follow_link();
    let down = send(&mut legs, 0, Priority::Nominal, Payload::Borrowed(&&[&b"x"[..]][..]));
    assert_eq!(down, Err(SendError::Refused { leg: 0, refusal: Refusal::Down }));
    assert_eq!(
        (legs[1].counters().failed, legs[1].media().tx_memory().statistics().in_use),
        (1, 0)
    );
}

#[test]
fn a_transfer_past_its_deadline_is_not_sent() {
    let (mut legs, [mut far]) = legs([false], 1 << 20);
    send(&mut legs, 0, Priority::Nominal, Payload::Views(&Gather::new())).unwrap();
    legs[0].flush(Instant(1_000_001));
    assert_eq!((deliver(&mut legs[0], &mut far, 1).len(), legs[0].counters().expired), (0, 1));
}

//! Gather lists, spans and mappings.

use std::io::Write;
use std::sync::Arc;

use twinlane_memory::*;

#[test]
fn every_slice_of_a_gather_list_reads_as_the_flat_bytes() {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(b"..lane..").unwrap();
    let live = LiveView::new(Arc::new(Mapping::sendable(file, 8).unwrap()), 2..6);
    assert_eq!(live.slice(1..2).file().unwrap().1, 3);

    let mut list = Gather::from(Shared::from_static(b"tw"));
    for view in
        [Shared::from_static(b"").into(), Shared::from_static(b"in").into(), View::from(live)]
    {
        list.push(view).unwrap();
    }
    list.push(Shared::from_owner("s")).unwrap();
    assert!(list.push(Shared::from_static(b"one too many")).is_err());
    for start in 0..=9 {
        for end in start..=9 {
            let mut flat = vec![0; end - start];
            list.slice(start..end).copy_to(&mut flat);
            assert_eq!(flat, b"twinlanes"[start..end]);
        }
    }
}

#[test]
fn streaming_and_zeroing_touch_exactly_their_span() {
    let mut random = fastrand::Rng::with_seed(2);
    let source: Vec<u8> = (0..20_000).map(|_| random.u8(1..)).collect();
    for _ in 0..300 {
        let (from, to, len) = (random.usize(..100), random.usize(..100), random.usize(..19_000));
        let (mut actual, mut expected) = (vec![7; 20_000], vec![7; 20_000]);
        expected[to..to + len].copy_from_slice(&source[from..from + len]);
        SpanMut::from(&mut actual[to..to + len]).stream_from(source[from..from + len].into());
        assert_eq!(actual, expected);
        expected[to..to + len / 2].fill(0);
        SpanMut::from(&mut actual[to..to + len / 2]).zero();
        assert_eq!(actual, expected);
    }
}

#[test]
fn two_mappings_of_a_file_see_each_other_and_none_is_longer_than_it() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(3 << 20).unwrap();
    let [writer, reader] =
        [Access::Write, Access::Read].map(|access| Mapping::new(&file, 3 << 20, access).unwrap());
    writer.store(8, 0x0123_4567_89ab_cdef_u64);
    assert_eq!(reader.load::<u64>(8), 0x0123_4567_89ab_cdef);
    assert_eq!(reader.span().as_ptr().addr() % HUGE_PAGE, 0);
    assert!(Mapping::new(&file, (3 << 20) + 1, Access::Read).is_err());
}

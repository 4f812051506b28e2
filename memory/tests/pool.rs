//! Pools, buffers and arenas, through their public interface.

use std::collections::HashSet;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, mpsc};
use std::thread;

use allocator_api2::vec::Vec as VecIn;
use twinlane_memory::*;

const LAYOUT: PoolLayout =
    PoolLayout::new(&[SizeClass { size: 64, count: 8 }, SizeClass { size: 1000, count: 4 }]);

fn pool() -> Pool {
    Pool::new(LAYOUT, Region::heap(LAYOUT.region_bytes())).unwrap()
}

#[test]
fn every_kind_of_region_yields_all_of_its_blocks() {
    let len = LAYOUT.region_bytes();
    let leaked = |len| Region::from_static(&mut vec![0; len + 1].leak()[1..]);
    let regions = [
        leaked(len),
        Region::heap(len),
        Region::pages(len).unwrap(),
        Region::huge_pages(len).unwrap(),
        Region::shared(len).unwrap().0,
    ];
    for region in regions {
        let pool = Pool::with_ledger(LAYOUT, region, leaked(LAYOUT.ledger_bytes())).unwrap();
        let held: Vec<_> = (0..12).map(|n| pool.copy_of(&[n; 64]).unwrap()).collect();
        assert_eq!(pool.buffer(1).unwrap_err(), OutOfMemory { wanted: 1 });
        for (n, buffer) in held.iter().enumerate() {
            assert_eq!(**buffer, [n as u8; 64]);
            assert_eq!(buffer.as_ptr().addr() % 64, 0);
            assert!(pool.contains(Span::from(&**buffer)));
        }
        let full = Statistics {
            capacity: 12,
            in_use: 12,
            bytes: 4608,
            bytes_in_use: 8 * 64 + 4 * 1024,
            peak: 12,
            failures: 1,
        };
        assert_eq!(pool.statistics(), full);
        drop(held);
        assert_eq!(pool.statistics(), Statistics { in_use: 0, bytes_in_use: 0, ..full });
    }
}

#[test]
fn a_shared_region_can_be_read_but_not_written_through_its_descriptor() {
    let (region, descriptor) = Region::shared(LAYOUT.region_bytes()).unwrap();
    let file = std::fs::File::from(descriptor);
    let _buffer = Pool::new(LAYOUT, region).unwrap().copy_of(b"seen").unwrap();
    let mut seen = [0; 4];
    file.read_exact_at(&mut seen, 0).unwrap();
    assert_eq!(&seen, b"seen");
    assert!(file.write_at(b"x", 0).is_err() && file.set_len(0).is_err());
}

#[test]
fn bad_layouts_are_refused() {
    let class = |size, count| SizeClass { size, count };
    let build = |layout| Pool::new(layout, Region::heap(4096)).unwrap_err();
    let (unsorted, empty, huge) =
        ([class(128, 1), class(64, 1)], [class(64, 0)], [class(usize::MAX, 2)]);
    assert_eq!(build(PoolLayout::new(&[])), LayoutError::Classes);
    assert_eq!(build(PoolLayout::new(&unsorted)), LayoutError::Classes);
    assert_eq!(build(PoolLayout::new(&empty)), LayoutError::Classes);
    assert_eq!(build(LAYOUT.aligned(48)), LayoutError::Alignment);
    assert_eq!(build(LAYOUT), LayoutError::TooSmall { given: 4096, needed: LAYOUT.region_bytes() });
    assert_eq!(
        build(PoolLayout::new(&huge)),
        LayoutError::TooSmall { given: 4096, needed: usize::MAX }
    );
}

#[test]
fn random_use_agrees_with_a_model() {
    let pool = pool();
    let mut random = fastrand::Rng::with_seed(1);
    let mut held: Vec<(Shared, u32)> = Vec::new();
    for step in 0..20_000 {
        let pick = random.usize(..held.len().max(1));
        match random.u8(..4) {
            0 => held.extend(
                pool.copy_of(&vec![step as u8; random.usize(..1100)]).map(|b| (b.freeze(), step)),
            ),
            1 if pick < held.len() => {
                let (bytes, block) = &held[pick];
                held.push((bytes.slice(0..random.usize(..=bytes.len())), *block));
            }
            _ if pick < held.len() && random.u8(..8) > 0 => drop(held.swap_remove(pick)),
            _ => {}
        }
        assert!(held.iter().all(|(bytes, block)| bytes.iter().all(|byte| *byte == *block as u8)));
        let blocks: HashSet<_> = held.iter().map(|(_, block)| block).collect();
        assert_eq!(pool.statistics().in_use, blocks.len());
    }
    assert!(pool.statistics().failures > 0);
}

#[test]
fn threads_never_get_the_same_block_and_free_each_others() {
    let pool = pool();
    let (send, receive) = mpsc::sync_channel::<Shared>(4);
    thread::scope(|scope| {
        for mark in 0..3 {
            let (pool, send) = (&pool, send.clone());
            scope.spawn(move || {
                for _ in 0..20_000 {
                    let Ok(buffer) = pool.copy_of(&[mark; 64]) else { continue };
                    let shared = buffer.freeze();
                    let _ = send.try_send(shared.clone());
                    assert_eq!(*shared, [mark; 64]);
                }
            });
        }
        drop(send);
        receive.iter().for_each(|bytes| assert_eq!(*bytes, [bytes[0]; 64]));
    });
    assert_eq!(pool.statistics().in_use, 0);
    assert_eq!((0..13).map_while(|_| pool.buffer(1).ok()).collect::<Vec<_>>().len(), 12);
}

#[test]
fn the_last_buffer_keeps_the_region_mapped_and_then_unmaps_it() {
    let (region, descriptor) = Region::shared(LAYOUT.region_bytes()).unwrap();
    let inode =
        std::os::unix::fs::MetadataExt::ino(&std::fs::File::from(descriptor).metadata().unwrap());
    let mapped = || {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        maps.lines()
            .any(|line| line.contains("memfd:twinlane") && line.contains(&format!(" {inode} ")))
    };
    let buffer = Pool::new(LAYOUT, region).unwrap().copy_of(b"alive").unwrap();
    assert!(mapped());
    thread::spawn(move || assert_eq!(&*buffer, b"alive")).join().unwrap();
    assert!(!mapped());
}

#[test]
fn a_foreign_owner_is_dropped_with_the_last_reference() {
    let bytes: Arc<[u8]> = Arc::from(&b"foreign"[..]);
    let part = Shared::from_owner(bytes.clone()).slice(3..7);
    assert_eq!((&*part, Arc::strong_count(&bytes)), (&b"eign"[..], 2));
    drop(part);
    assert_eq!(Arc::strong_count(&bytes), 1);
}

#[test]
fn collections_live_in_pools_and_arenas() {
    let pool = pool();
    let mut numbers = VecIn::new_in(pool.clone());
    numbers.extend(0..200u32);
    assert!(pool.contains(Span::from(&*VecIn::<u8, _>::with_capacity_in(9, &pool))));
    assert_eq!((numbers.iter().sum::<u32>(), pool.statistics().in_use), (19_900, 1));
    assert!(numbers.try_reserve(1000).is_err());
    drop(numbers);

    let mut arena = Arena::new(pool.buffer(100).unwrap());
    let _byte = VecIn::<u8, _>::with_capacity_in(1, &arena).leak();
    let mut words = VecIn::<u64, _>::with_capacity_in(11, &arena);
    assert_eq!((words.as_ptr().addr() % 8, arena.used()), (0, 96));
    assert!(words.try_reserve_exact(12).is_err());
    drop(words);
    arena.reset();
    assert_eq!(arena.used(), 0);
    drop(arena);
    assert_eq!(pool.statistics().in_use, 0);
}

#[test]
fn a_list_agrees_with_a_vec_and_drops_what_it_holds() {
    let (pool, token, mut random) = (pool(), Arc::new(()), fastrand::Rng::with_seed(8));
    let (mut list, mut model, mut refused) = (List::new(), Vec::new(), 0);
    for value in 0..5000u16 {
        let place = random.usize(..=model.len());
        match random.u8(..100) {
            0..70 if list.insert(&pool, place, (value, token.clone())).is_ok() => {
                model.insert(place, value)
            }
            0..70 => refused += 1,
            70..99 => assert_eq!(
                list.remove(place).map(|held| held.0),
                (place < model.len()).then(|| model.remove(place))
            ),
            _ => (list.retain(|held| held.0 % 2 == 0), model.retain(|held| held % 2 == 0)).0,
        }
        assert!(
            list.iter().map(|held| &held.0).eq(&model)
                && Arc::strong_count(&token) == model.len() + 1
        );
    }
    drop(list);
    assert!(refused > 0 && Arc::strong_count(&token) == 1 && pool.statistics().in_use == 0);
}

#[test]
fn scattered_fragments_read_lazily_flatten_on_request_and_each_go_home() {
    let [first, second, state] = [pool(), pool(), pool()];
    let mut payload = Scattered::default();
    for (home, bytes) in [(&first, &b"twin"[..]), (&second, b""), (&second, b"lane")] {
        payload.push(&state, home.copy_of(bytes).unwrap().freeze()).unwrap();
    }
    let (mut middle, in_use) =
        ([0; 9], || [&first, &second, &state].map(|pool| pool.statistics().in_use));
    assert_eq!(
        (payload.read_at(3, &mut middle), &middle[..5], payload.contiguous(), in_use()),
        (5, &b"nlane"[..], None, [1, 1, 1])
    );
    assert_eq!((payload.flatten(&state, 16).unwrap(), in_use()), (&b"twinlane"[..], [0, 0, 1]));
}

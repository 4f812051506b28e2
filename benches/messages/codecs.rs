//! Typed publishers and subscribers on Cyphal/UDP, in memory.

use std::cell::RefCell;
use std::hint::black_box;
use std::rc::Rc;

use canadensis_data_types::uavcan::primitive::array::real32_1_0::Real32;
use twinlane::codec::{Decode, Dsdl, Encode, Postcard, Raw, Rkyv};
use twinlane::media::Instant;
use twinlane::message::{Publisher, Subscriber, Subscription};

use crate::memory::{PAUSE, Recording, SUBJECT, node};
use crate::{Bus, Case, race, text};

const MOST: usize = 512;

pub fn report() {
    println!("\n| Codec | Value | Publish, ns | Receive and decode, ns |\n|---|---|---|---|");
    row::<[u8], Raw>("Raw", "32 bytes", Box::new([7; 32]));
    row::<[f32; 8], Rkyv>("Rkyv", "8 floats", Box::new([1.5; 8]));
    row::<[f32; 8], Postcard>("Postcard", "8 floats", Box::new([1.5; 8]));
    let floats = |count| Box::new(Real32 { value: (0..count).map(|_| 1.5).collect() });
    row::<Real32, Dsdl>("Dsdl", "8 floats", floats(8));
    row::<[u8], Raw>("Raw", "256 bytes", Box::new([7; 256]));
    row::<[f32; 64], Rkyv>("Rkyv", "64 floats", Box::new([1.5; 64]));
    row::<[[f32; 8]; 8], Postcard>("Postcard", "64 floats", Box::new([[1.5; 8]; 8]));
    row::<Real32, Dsdl>("Dsdl", "64 floats", floats(64));
}

fn row<T: ?Sized + 'static, C: Encode<T> + Decode<T> + 'static>(
    codec: &str,
    name: &str,
    value: Box<T>,
) {
    let tape = Rc::<RefCell<_>>::default();
    let mut recorder = node(Some(9), Bus::Udp, 1, Some(tape.clone()), &Rc::default());
    let mut publisher = Publisher::<T, C>::new(SUBJECT, MOST);
    let record = |_| {
        publisher.publish(&mut recorder, Instant(0), &value).unwrap();
        tape.take()
    };
    let recording: Recording = (0..32).map(record).collect();

    let mut sender = node(Some(9), Bus::Udp, 1, None, &Rc::default());
    let publish: Case =
        Box::new(move || publisher.publish(&mut sender, Instant(0), black_box(&value)).is_ok());

    let (mut receiver, mut now) = (node(None, Bus::Udp, 1, None, &recording), Instant(0));
    let subscriber =
        Subscriber::<T, C>::new(&mut receiver, SUBJECT, Subscription::new(MOST)).unwrap();
    let count = recording.len();
    let receive: Case = Box::new(move || {
        let mut decoded = 0;
        now += PAUSE;
        for _ in 0..count {
            receiver.poll(now);
            while let Some(mut sample) = subscriber.receive(&mut receiver) {
                decoded += usize::from(black_box(sample.value()).is_ok());
            }
        }
        decoded == count
    });
    let times = race(&mut [publish, receive]);
    let each = times[1].map(|time| time / count as f64);
    println!("| {codec} | {name} | {} | {} |", text(times[0], 0), text(each, 0));
}

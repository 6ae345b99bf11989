fn squares() -> u32 {
    let threads: Vec<_> = (1..=8).map(|n| std::thread::spawn(move || n * n)).collect();
    threads.into_iter().map(|thread| thread.join().unwrap()).sum()
}

fn main() {
    println!("{}", squares());
}

#[test]
fn eight_threads_add_up() {
    assert_eq!(squares(), 204);
}

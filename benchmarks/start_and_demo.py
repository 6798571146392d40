"""How long a new user waits for `cbns --help` and for `cbns demo`."""

from measure import cbns, machine

if __name__ == "__main__":
    print(machine())
    for command in (["--help"], ["demo", "--device", "cpu"]):
        measured = cbns(*command)
        print(f"cbns {' '.join(command)}: {measured.seconds:.1f} s, {measured.gigabytes:.2f} GB")

name: plays

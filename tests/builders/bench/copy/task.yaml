instruction: Copy /built to /answer.
difficulty: easy
disable_asciinema: true

test: sum
	./sum

sum: main.o $(patsubst %.c,%.o,$(wildcard part*.c))
	$(CC) -o $@ $^

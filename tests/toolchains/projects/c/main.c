#include <stdio.h>

int part1(void), part24(void);

int main(void) {
    printf("%d\n", part1() + part24());
    return part1() + part24() != 25;
}

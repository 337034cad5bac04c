#include <stdlib.h>

static void *volatile kept;

void plug_in(void) { kept = malloc(2468); }

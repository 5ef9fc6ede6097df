// The multiple-choice knapsack, solved exactly.
#pragma once

typedef struct {
    double cost, weight; // finite, from 0 up
} Item;

// Picks one of each group's items, [group][item], for the least total cost whose total weight is within the limit.
// False if even the lightest items exceed it; `picks` then holds those.
bool knapsack_solve(int *picks, const Item *items, int groups, int items_per_group, double limit);

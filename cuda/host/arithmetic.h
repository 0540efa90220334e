// The arithmetic by which a tape serves many sizes. _runtime/replaying/traced.py writes it.
#pragma once

#include <c10/util/SmallVector.h>

#include <cmath>
#include <vector>

namespace hybridops {

// A call's own numbers, and then the results of the formulas. A double holds any size exactly.
using Values = c10::SmallVector<double, 256>;

// A constant, or the value at a place.
struct Number {
  double constant = 0;
  int place = -1;

  double in(const Values& values) const { return place < 0 ? constant : values[place]; }
};

// One that compares is a guard, and gives no value. `l` is <=, `n` is !=, and `f` rounds down.
struct Formula {
  char sign;
  Number left, right;
};

// False if a guard fails.
inline bool evaluate(const std::vector<Formula>& formulas, Values& values) {
  for (const Formula& each : formulas) {
    const double a = each.left.in(values), b = each.right.in(values);
    bool holds = true;
    switch (each.sign) {
      case '+':
        values.push_back(a + b);
        break;
      case '-':
        values.push_back(a - b);
        break;
      case '*':
        values.push_back(a * b);
        break;
      case '/':
        values.push_back(a / b);
        break;
      case 'f':
        values.push_back(std::floor(a / b));
        break;
      case '%':
        values.push_back(a - b * std::floor(a / b));
        break;
      case '<':
        holds = a < b;
        break;
      case 'l':
        holds = a <= b;
        break;
      case '=':
        holds = a == b;
        break;
      case 'n':
        holds = a != b;
        break;
      default:
        holds = false;
    }
    if (!holds) return false;
  }
  return true;
}

}  // namespace hybridops
